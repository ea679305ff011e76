// What --drop may take from a quantised model.
#pragma once

#include "job/input.hpp"

namespace shardwright {

/// Throws if the input's opened tensors have a quantised weight without a part that it had in `before`.
void require_whole_weights(const Input& input, const StateDict& before);

}  // namespace shardwright
