// Runs programs. All ranks go through the instructions together: between two moves each works alone, on whichever
// thread is free. So any number of ranks runs on any number of cores, and no rank ever waits for a message.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "execute/cluster.hpp"

namespace shardwright {

using Inputs = std::map<std::string, HostTensor>;

/// Fills `out` with a rank's region of a weight, as f32. Any thread may call it.
using WeightReader = std::function<void(const Parameter&, std::int64_t rank, const Region&, std::span<std::byte> out)>;

class Executor {
 public:
  /// Unless `keeps_weights`, each is read when it is reached and dropped after use.
  Executor(Cluster& cluster, WeightReader read, bool keeps_weights);

  /// `program` and `inputs` must last until the run ends. Effects carry over from the run before.
  void start(const Program& program, const Inputs& inputs, std::int64_t position = 0);
  /// Runs to the next probe and returns it, or to the end and returns null.
  const Instruction* advance();

  std::vector<Held> collect(std::size_t value) { return cluster_.collect(parts_[value], program_->values[value]); }
  /// Replaces a value that is not partial with this process's parts of `whole`.
  void overwrite(std::size_t value, const HostTensor& whole);
  /// Runs a program to its end. The first process gets its outputs.
  Inputs run(const Program& program, const Inputs& inputs, std::int64_t position = 0);

 private:
  /// What a rank keeps from one run to the next.
  struct Kept {
    std::map<const Parameter*, Block> weights;
    std::map<std::string, Block> effects;
  };

  void run_alone(std::int64_t rank, std::size_t end);
  void execute(const Instruction& instruction, std::int64_t rank);
  void load(const Instruction& instruction, std::int64_t rank);
  void compute(const Instruction& instruction, std::int64_t rank);
  void remember(const Instruction& instruction, std::int64_t rank);
  Block& block(std::size_t value, std::int64_t rank) { return parts_[value][rank - cluster_.local().begin]; }
  Array array(std::size_t value, std::int64_t rank);
  void fill(std::size_t value, std::int64_t rank, const HostTensor& whole);

  Cluster& cluster_;
  WeightReader read_;
  bool keeps_weights_;
  std::vector<Kept> kept_;

  const Program* program_ = nullptr;
  const Inputs* inputs_ = nullptr;
  std::int64_t position_ = 0;
  std::size_t next_ = 0;
  std::vector<Parts> parts_;
  /// For each instruction, the values that nothing needs after it.
  std::vector<std::vector<std::size_t>> expiring_;
};

}  // namespace shardwright
