// Whether the config of a base is true of the checkpoint that takes it. A run may have added layers or biases.
#pragma once

#include "job/input.hpp"

namespace shardwright {

/// Throws if the base's config would make a loader pass over trained tensors, or make up missing ones. The family
/// tells; with none, the base's own tensors do.
void require_base_fit(const Context& context, const Input& input);

}  // namespace shardwright
