// A state dict's tensors, as a module tree is built from them.
#pragma once

#include <shardwright/state_dict.hpp>

#include "model/assembler.hpp"

namespace shardwright {

/// With plain dims.
std::shared_ptr<Parameter> parameter_of(const StateDict::Tensor& tensor);
/// The model's tensors by name.
StoredParameters parameters_of(const StateDict& state);

}  // namespace shardwright
