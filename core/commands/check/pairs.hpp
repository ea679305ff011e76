// Which tensor of one checkpoint answers to which of another, and in how many rows.
#pragma once

#include "job/input.hpp"
#include "transfer/difference.hpp"

namespace shardwright {

/// A tensor to read, and the one to compare it with, if any. Their shapes leave out the rows that need not be equal.
struct Pair {
  StateDict::Tensor ours;
  std::optional<StateDict::Tensor> theirs{};
  /// Set if the job asked for a change that rounds `theirs`, which is exact.
  std::optional<DType> rounded_to{};
  bool keeps_precision = false;
  /// Set if the job asked for `ours` to be quantised. It is then decoded, and `rounded_to` came first.
  std::shared_ptr<const Encoded> quantised{};
  Difference difference{};

  bool is_comparable() const;
  bool is_judged_by_groups() const;
};

/// With no `theirs`, each of our tensors alone. Tensors that only one side has are problems.
std::vector<Pair> pair_tensors(const Context& context, const Input& ours, const Input* theirs, Findings& findings);

}  // namespace shardwright
