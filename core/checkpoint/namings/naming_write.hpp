// From the tensors that the model's library loads to those that a trainer or an engine stores.
#pragma once

#include <set>
#include <shardwright/state_dict.hpp>

#include "checkpoint/namings/naming.hpp"

namespace shardwright {

struct StoringOptions {
  /// If not empty, the names to prefer among a mapping's: those that the source had.
  std::set<std::string> spellings{};
  /// A tensor that no mapping describes keeps its name. Otherwise it is an error.
  bool keeps_unknown = false;
};

/// Renames, fuses, stacks and pads. Moments go as their parameters do. No tensor is cut yet.
StateDict apply_views(const Convention& convention, StateDict logical, const StoringOptions& options);

/// The model's stored tensors with the cuts and stages that the naming fixes, for the planner. Throws, listing the
/// sizes that work, unless every rank of the convention's mesh gets the same.
std::vector<PlannedTensor> cuts_of(const Convention& convention, const StateDict& stored);

}  // namespace shardwright
