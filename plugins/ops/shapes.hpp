// Shape arithmetic that the shipped ops share.
#pragma once

#include <algorithm>
#include <numeric>
#include <shardwright/plugin.hpp>

namespace shardwright::ops {

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw Error(otherwise);
}

/// An axis attribute, which may count from the end, as a dim.
inline std::size_t dim_for(std::int64_t axis, const Shape& shape) {
  require(axis >= -std::ssize(shape) && axis < std::ssize(shape), "the axis is outside the tensor");
  return static_cast<std::size_t>(axis < 0 ? axis + std::ssize(shape) : axis);
}

inline std::int64_t product(const Shape& shape, std::size_t begin, std::size_t end) {
  return count(
      Shape(shape.begin() + static_cast<std::ptrdiff_t>(begin), shape.begin() + static_cast<std::ptrdiff_t>(end)));
}

/// An array seen as [outer, size, inner] around one dim.
struct Around {
  std::int64_t outer;
  std::int64_t size;
  std::int64_t inner;

  Around(const Shape& shape, std::size_t dim)
      : outer(product(shape, 0, dim)), size(shape[dim]), inner(product(shape, dim + 1, shape.size())) {}
};

/// A tensor whose dim d has the factor d, but for `whole`, which is never cut.
inline Signature::Tensor by_position(const Shape& shape, std::size_t whole = SIZE_MAX) {
  Signature::Tensor tensor{shape, {}};
  for (std::size_t d = 0; d < shape.size(); ++d)
    tensor.dims.push_back({d == whole ? Signature::never_cut : static_cast<int>(d)});
  return tensor;
}

inline Shape random_shape(const Pick& pick, std::int64_t least_dims, std::int64_t most_dims) {
  Shape shape(static_cast<std::size_t>(pick(least_dims, most_dims)));
  for (std::int64_t& size : shape) size = pick(1, 6);
  return shape;
}

/// `shape` with some leading dims left off and some set to 1.
inline Shape random_broadcast(const Pick& pick, Shape shape) {
  if (pick(0, 1) == 0) shape.erase(shape.begin(), shape.begin() + pick(0, std::ssize(shape)));
  for (std::int64_t& size : shape) size = pick(0, 4) == 0 ? 1 : size;
  return shape;
}

/// Where element number `flat` of an array of `shape` comes from in one of `operand`, which broadcasts to it.
inline std::int64_t broadcast_offset(std::int64_t flat, const Shape& shape, const Shape& operand) {
  std::int64_t offset = 0;
  std::int64_t stride = 1;
  for (std::size_t back = 1; back <= operand.size(); ++back) {
    const std::int64_t size = shape[shape.size() - back];
    const std::int64_t own = operand[operand.size() - back];
    if (own > 1) offset += flat % size * stride;
    flat /= size;
    stride *= own;
  }
  return offset;
}

/// Shares rows among the kernel's threads, unless there is too little work for that to pay.
template <class Work>
void for_rows(const Kernel& kernel, std::int64_t rows, std::int64_t row_size, Work work) {
  if (rows * row_size == 0) return;
  const auto stretch = [&](Range range) {
    for (std::int64_t row = range.begin; row < range.end; ++row) work(row);
  };
  rows* row_size < 32768 ? stretch({0, rows}) : kernel.parallel(rows, stretch);
}

}  // namespace shardwright::ops
