// From the tensors of a Hugging Face folder to those that a trainer or an engine stores.
#pragma once

#include <set>

#include "formats/naming.hpp"
#include "formats/stored_model.hpp"

namespace shardwright {

struct StoringOptions {
  /// If not empty, the names to prefer among a rule's: those that the source had.
  std::set<std::string> spellings{};
  /// A tensor that no rule describes keeps its name. Otherwise it is an error.
  bool keeps_unknown = false;
};

/// Renames, fuses, stacks and pads. Moments go as their parameters do. No tensor is cut yet.
StoredModel apply_views(const Convention& convention, const StoredModel& logical, const StoringOptions& options);

/// Cuts stored tensors over the plan's mesh as the naming says. Throws, listing the sizes that work, unless every
/// rank gets the same.
void apply_cuts(const Convention& convention, StoredModel& model);

}  // namespace shardwright
