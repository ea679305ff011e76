// A state dict's tensors, as a module tree is built from them.
#pragma once

#include <shardwright/state_dict.hpp>

#include "model/assembler.hpp"

namespace shardwright {

/// The model's tensors by name, with plain dims.
StoredParameters parameters_of(const StateDict& state);

}  // namespace shardwright
