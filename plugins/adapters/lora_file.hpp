// What a PEFT LoRA adapter holds for each module, read from its tensors' names and its config.
#pragma once

#include <regex>
#include <shardwright/adapter.hpp>

#include "paths.hpp"

namespace shardwright::lora {

using ParameterPtr = std::shared_ptr<Parameter>;

/// The tensors of one low-rank update.
struct Factors {
  ParameterPtr a;
  ParameterPtr b;
  /// DoRA's length for each output.
  ParameterPtr magnitude;
  /// B's.
  ParameterPtr bias;
  /// An embedding's A is [rank, vocab], and its table is stored as [in, out].
  bool is_lookup = false;

  Adapter::Tensors all() const;
};

struct Saved {
  /// Any of its tensors, for messages.
  std::string example;
  /// One for each of PEFT's wrappers around the module, the innermost first.
  std::vector<Factors> updates;
  /// Tensors that are saved whole, by their names in the module.
  std::map<std::string, ParameterPtr> whole;
  /// Whether those are of a copy of the module, which shares nothing. PEFT loads any others into the base's own
  /// tensors.
  bool is_copy = false;
  /// What PEFT saves beside such a copy at times, and never runs: the frozen original, and the copy under a second
  /// name.
  std::multimap<std::string, ParameterPtr> spare;
  /// Rows of the weight that were trained, and their numbers. A head that follows its table's may have no numbers.
  ParameterPtr rows;
  Shape row_numbers;
};

/// By the modules' paths as the adapter has them.
std::map<std::string, Saved> modules_in(const Data& config, const Adapter::Tensors& tensors);

std::vector<TrainedTensor> trained_tensors(const Data& config, const Adapter::Tensors& tensors);

/// The factor on each B A.
class Scales {
 public:
  explicit Scales(const Data& config);

  /// For the module or parameter at `path`, which PEFT may have `fused` from that many modules that the config names.
  /// Throws unless the config gives it the rank that it has.
  double of(const std::string& path, const Parameter& a, std::int64_t rank, std::int64_t fused = 1) const;

 private:
  /// As in PEFT, the key is a regular expression for the end of a path, and the first that fits wins.
  using Exceptions = std::vector<std::pair<std::regex, const Data*>>;

  static Exceptions compiled(const Data& patterns);
  static const Data* exception_for(const std::string& path, const Exceptions& exceptions);

  const Data& config_;
  Exceptions ranks_;
  Exceptions alphas_;
};

}  // namespace shardwright::lora
