// Arithmetic on sizes that came from a file.
#pragma once

#include <cstdint>
#include <shardwright/error.hpp>
#include <string>

namespace shardwright {

inline std::int64_t checked_multiply(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) {
    throw Error("a size overflows 64 bits: " + std::to_string(a) + " × " + std::to_string(b));
  }
  return product;
}

inline std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) {
    throw Error("a size overflows 64 bits: " + std::to_string(a) + " + " + std::to_string(b));
  }
  return sum;
}

constexpr std::int64_t ceil_divide(std::int64_t a, std::int64_t b) { return a / b + (a % b > 0 ? 1 : 0); }

}  // namespace shardwright
