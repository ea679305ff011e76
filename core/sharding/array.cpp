#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/kernel.hpp>

namespace shardwright {
namespace {

template <class T>
std::span<T> elements(const Array& array, DType dtype) {
  if (array.dtype != dtype)
    throw Error(fmt::format("expected an operand of {}, found {}", name_of(dtype), name_of(array.dtype)));
  return {reinterpret_cast<T*>(array.data), static_cast<std::size_t>(count(array.shape))};
}

}  // namespace

std::span<std::byte> Array::bytes() const { return {data, static_cast<std::size_t>(bytes_of(dtype, count(shape)))}; }
std::span<float> Array::floats() const { return elements<float>(*this, DType::f32); }
std::span<std::int64_t> Array::integers() const { return elements<std::int64_t>(*this, DType::i64); }

std::vector<std::int64_t> Array::indices(std::size_t dim) const {
  std::vector<std::int64_t> all;
  all.reserve(static_cast<std::size_t>(shape[dim]));
  for (const Range& range : region[dim]) {
    for (std::int64_t index = range.begin; index < range.end; ++index) all.push_back(index);
  }
  return all;
}

}  // namespace shardwright
