// The loops that touch every element: finding a group's extremes, and rounding its values to codes of one byte each.
// They use vector instructions if the processor has them, and give the same bytes without.
#pragma once

#include <cstddef>
#include <cstdint>
#include <shardwright/dtype.hpp>
#include <span>

namespace shardwright::encodings {

/// The numbers that codes stand for.
struct Grid {
  int bits = 8;
  /// 0 for integers.
  int mantissa_bits = 0;
  float least = 0;
  float greatest = 0;
  /// Below this, floats are evenly spaced.
  float least_normal = 0;

  static constexpr Grid integers(int bits) {
    const auto half = static_cast<float>(1 << (bits - 1));
    return {bits, 0, -half, half - 1};
  }
  constexpr bool is_float() const { return mantissa_bits > 0; }
};

inline constexpr Grid e4m3_grid{8, 3, -448, 448, 0x1p-6F};
inline constexpr Grid e2m1_grid{4, 1, -6, 6, 1};

/// They always include 0.
struct Extremes {
  float least = 0;
  float greatest = 0;
};

/// What is done to one group's values before they are rounded.
struct Scaling {
  float factor = 1;
  /// Added to each. 0 makes negative zeros positive, and -0 leaves them.
  float zero = 0;
};

/// What all the groups of a weight have in common.
struct Coding {
  Grid grid;
  /// Of the weight: f32, bf16 or f16.
  DType dtype = DType::f32;
  /// Each intermediate result is rounded to this, which is `dtype` or f32.
  DType working = DType::f32;
  /// Whether a factor multiplies, rather than divides. The last bit can differ, and with it a tie.
  bool multiplies = false;
  /// Whether a tie between floats goes away from zero, rather than to the even code.
  bool ties_away = false;
  /// Added to an integer to make its code.
  int offset = 0;
};

/// The nearest value of f32, bf16 or f16.
float rounded_to(DType dtype, float value);
/// The nearest code, or the last on that side.
std::uint8_t code_of(const Coding& coding, float value);
/// The nearest of a grid's floats.
float rounded_to(const Grid& grid, float value);

/// Widens each of `groups` to include its `width` elements of the row. The last may have fewer.
void observe(DType dtype, const std::byte* row, std::int64_t columns, std::int64_t width, std::span<Extremes> groups);
/// Makes a code for each element of the row.
void encode(const Coding& coding, const std::byte* row, std::int64_t width, std::span<const Scaling> groups,
            std::span<std::uint8_t> codes);

}  // namespace shardwright::encodings
