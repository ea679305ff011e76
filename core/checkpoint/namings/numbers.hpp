// Small tensors as lists of numbers, for what a naming computes from a tensor or in place of one.
#pragma once

#include <functional>
#include <shardwright/state_dict.hpp>

namespace shardwright {

using Numbers = std::vector<double>;

/// Throws unless a tensor is small enough to be held as numbers, and is of floats or of 32 or 64-bit integers.
void require_numbers(const std::string& name, DType dtype, const Shape& shape);
/// In row-major order.
Numbers numbers_in(const StateDict::Tensor& tensor);

/// Floats are rounded to nearest.
std::string bytes_as(DType dtype, const Numbers& values);
Numbers rounded_to(DType dtype, const Numbers& values);
bool holds_exactly(DType dtype, const Numbers& values);

/// Its values are computed whenever it is read, so that many such tensors take no memory.
StateDict::Tensor computed_tensor(std::string name, DType dtype, Shape shape, std::function<Numbers()> values);

}  // namespace shardwright
