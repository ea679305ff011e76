// How two runs of elements differ.
#pragma once

#include <cstddef>
#include <cstdint>
#include <shardwright/dtype.hpp>
#include <span>
#include <string>

namespace shardwright {

struct Difference {
  /// Counts bytes for a type whose elements are not read as numbers.
  std::int64_t elements = 0;
  /// NaN if one side alone is NaN, or if the elements are not read as numbers.
  double largest = 0;
  /// Elements that are -0 on one side and +0 on the other. They are equal, and so not among `elements`.
  std::int64_t zero_signs = 0;

  /// Elements of one dtype must have the same bits, but for the sign of a zero; of two dtypes, the same value.
  static Difference between(DType a_dtype, std::span<const std::byte> a, DType b_dtype, std::span<const std::byte> b);

  Difference& operator+=(const Difference& other);
};

/// "3 elements differ, and the largest difference is 0.25"
std::string to_string(const Difference& difference);

}  // namespace shardwright
