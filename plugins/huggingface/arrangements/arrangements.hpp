// How transformers names and stacks a model's tensors, in memory and in the files that it saves.
#pragma once

#include <shardwright/model_library.hpp>

namespace shardwright::huggingface {

Arrangement arrangement_of(const Registry& registry, const StateDict& state, Form form);

}  // namespace shardwright::huggingface
