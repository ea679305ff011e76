// Operands that consist of heads.
#pragma once

#include "shapes.hpp"

namespace shardwright::ops {

/// An operand as [batch, tokens, heads, width], whether or not its last two dims are packed into one.
struct Heads {
  float* data;
  std::int64_t tokens;
  std::int64_t width;
  std::int64_t all;
  /// The global number of each head held here.
  Shape numbers;

  Heads(const Array& array, std::int64_t head_width)
      : data(array.floats().data()), tokens(array.shape[1]), width(head_width) {
    const std::int64_t step = array.shape.size() == 3 ? width : 1;
    all = array.global_shape[2] / step;
    for (const Range& range : array.region[2]) {
      for (std::int64_t index = range.begin; index < range.end; index += step) numbers.push_back(index / step);
    }
  }

  std::int64_t stride() const { return std::ssize(numbers) * width; }
  float* at(std::int64_t batch, std::int64_t token, std::int64_t head) const {
    return data + (batch * tokens + token) * stride() + head * width;
  }
};

}  // namespace shardwright::ops
