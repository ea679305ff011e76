// Runs programs. All ranks go through the instructions together: between two collectives each works alone, on
// whichever thread is free. So any number of ranks runs on any number of cores, and no rank ever waits for a message.
#pragma once

#include <functional>
#include <map>
#include <shardwright/module.hpp>
#include <unordered_map>

#include "execute/cluster.hpp"
#include "execute/sweep.hpp"

namespace shardwright {

using Inputs = std::map<std::string, HostTensor>;

/// Fills `out` with a rank's region of a weight, as f32. Any thread may call it.
using WeightReader = std::function<void(const Parameter&, std::int64_t rank, const Region&, std::span<std::byte> out)>;

/// The f32 bytes that these ranks load in one run of the program.
std::int64_t loaded_bytes(const Program& program, Range ranks);
/// Whether those of all ranks could be kept from one run to the next, with room to spare.
bool weights_fit_in_memory(const Program& program);

class Executor {
 public:
  /// Programs name their ops in `registry` and their weights in `root`. Unless `keeps_weights`, each is read when it is
  /// reached and dropped after use, and a stack's one member at a time.
  Executor(Cluster& cluster, const Registry& registry, const Module& root, WeightReader read, bool keeps_weights);

  Cluster& cluster() const { return cluster_; }

  /// `program` and `inputs` must last until the run ends. States carry over from the run before.
  void start(const Program& program, const Inputs& inputs, std::int64_t position = 0);
  /// Runs to the next probe and returns it, or to the end and returns null.
  const Instruction* advance();

  std::vector<Held> collect(std::size_t value) { return cluster_.collect(parts_[value], program_->values[value]); }
  /// Makes a value equal to `whole` on the ranks of this process.
  void overwrite(std::size_t value, const HostTensor& whole);
  /// Runs a program to its end. The first process gets its outputs.
  Inputs run(const Program& program, const Inputs& inputs, std::int64_t position = 0);

 private:
  /// What a rank keeps from one run to the next.
  struct Kept {
    std::unordered_map<std::string, Block> weights;
    std::unordered_map<std::string, Block> states;
  };

  void run_alone(std::int64_t rank, std::size_t end);
  void run_sweep(const Sweep& sweep, std::int64_t rank);
  void run_member(const Sweep& sweep, std::int64_t rank, std::int64_t member);
  void execute(const Instruction& instruction, std::int64_t rank);
  void constant(const Instruction& instruction, std::int64_t rank);
  const Parameter& parameter(const std::string& name, std::span<const std::int64_t> shape) const;
  void load(const Instruction& instruction, std::int64_t rank);
  void read_weight(const std::string& name, std::int64_t rank, const Array& part);
  void compute(const Instruction& instruction, std::int64_t rank);
  void run_kernel(const Instruction& instruction, std::int64_t rank, std::vector<Array> inputs,
                  std::vector<Array> outputs);
  void read_state(const Instruction& instruction, std::int64_t rank);
  void remember(const Instruction& instruction, std::int64_t rank);
  Kept& kept_on(std::int64_t rank) { return kept_[rank - cluster_.local().begin]; }
  Block& block(std::size_t value, std::int64_t rank) { return parts_[value][rank - cluster_.local().begin]; }
  /// With no data.
  Array outline(std::size_t value, std::int64_t rank) const;
  Array array(std::size_t value, std::int64_t rank);
  void fill(std::size_t value, std::int64_t rank, const HostTensor& whole);

  Cluster& cluster_;
  const Registry& registry_;
  std::unordered_map<std::string, const Parameter*> parameters_;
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
  std::map<std::size_t, Sweep> sweeps_;
  std::vector<bool> is_swept_;
};

}  // namespace shardwright
