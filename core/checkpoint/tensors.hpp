// Questions about a state dict's tensors. Those about values read the files.
#pragma once

#include <shardwright/state_dict.hpp>

#include "base/work.hpp"
#include "model/assembler.hpp"

namespace shardwright {

/// The model's tensors by name, with plain dims.
StoredParameters parameters_of(const StateDict& state);

/// The float dtype that most of the model's elements have.
std::optional<DType> main_dtype(const StateDict& state);

bool have_equal_values(const StateDict::Tensor& a, const StateDict::Tensor& b, Work& work);

/// The row from which all are zero, and at least `first`.
std::int64_t start_of_zero_rows(const StateDict::Tensor& tensor, std::int64_t first);

}  // namespace shardwright
