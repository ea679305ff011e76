// Questions about a state dict's tensors. Those about values read the files.
#pragma once

#include <optional>
#include <shardwright/state_dict.hpp>
#include <shardwright/values.hpp>

namespace shardwright::huggingface {

/// The float dtype that most of the model's elements have.
std::optional<DType> main_dtype(const StateDict& state);

/// The row from which all are zero, and at least `first`.
std::int64_t start_of_zero_rows(const StateDict::Tensor& tensor, std::int64_t first);

}  // namespace shardwright::huggingface
