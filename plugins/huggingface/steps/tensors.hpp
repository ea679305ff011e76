// Questions about a state dict's tensors. Those about values read the files.
#pragma once

#include <optional>
#include <shardwright/state_dict.hpp>

namespace shardwright::huggingface {

/// What a config calls f32, f16 or bf16.
const char* torch_name(DType dtype);

/// The one of those three that most of the model's elements have.
std::optional<DType> main_dtype(const StateDict& state);

/// The row from which all are zero, and at least `first`.
std::int64_t start_of_zero_rows(const StateDict::Tensor& tensor, std::int64_t first);

}  // namespace shardwright::huggingface
