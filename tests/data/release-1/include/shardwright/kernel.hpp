// What an op's kernel is handed: one rank's part of each operand and result.
#pragma once

#include <cstddef>
#include <functional>
#include <shardwright/data.hpp>
#include <shardwright/dtype.hpp>
#include <shardwright/region.hpp>
#include <span>
#include <vector>

namespace shardwright {

/// Borrowed for the length of the call. A rank's part may be empty.
struct SHARDWRIGHT_API Array {
  /// Of the whole tensor.
  Shape global_shape;
  /// The global indices held here.
  Region region;
  /// Of the part held here, which is dense and row-major.
  Shape shape;
  /// Weights of any float type arrive as f32, and ids as i64.
  DType dtype = DType::f32;
  std::byte* data = nullptr;

  std::span<std::byte> bytes() const;
  // These throw if the array is of the other type.
  std::span<float> floats() const;
  std::span<std::int64_t> integers() const;

  /// The global index of each local one along a dim.
  std::vector<std::int64_t> indices(std::size_t dim) const;
};

struct Kernel {
  std::vector<Array> inputs;
  /// Not cleared beforehand.
  std::vector<Array> outputs;
  const Data& attributes;
  /// How many tokens came before this call's: more than 0 while decoding.
  std::int64_t position = 0;
  /// How many threads this rank has.
  std::int64_t threads = 1;
  /// Calls `work` with stretches that together make up 0 to `items`, on those threads.
  std::function<void(std::int64_t items, const std::function<void(Range)>& work)> parallel{};
};

}  // namespace shardwright
