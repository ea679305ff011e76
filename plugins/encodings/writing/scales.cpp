#include "scales.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

namespace shardwright::encodings {
namespace {

constexpr float least_f32 = std::numeric_limits<float>::min();
constexpr float least_f16 = 0x1p-14F;
constexpr float least_subnormal_f16 = 0x1p-24F;
constexpr float least_subnormal_e4m3 = 0x1p-9F;
constexpr float global_range = e4m3_grid.greatest * e2m1_grid.greatest;

/// The distance from 1 to the next value.
float epsilon_of(DType dtype) {
  if (dtype == DType::f32) return std::numeric_limits<float>::epsilon();
  return dtype == DType::f16 ? 0x1p-10F : 0x1p-7F;
}

/// The power of two that is left once `carry` is added to the mantissa.
float power_of_two(float magnitude, std::uint32_t carry) {
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(magnitude) + carry) & 0x7F800000U);
}

/// The largest magnitude goes to the grid's last binade, or from 1.75 times a power of two, to the one before.
GroupScale nearest_power(const Coding& coding, float largest) {
  float power = std::min(power_of_two(largest, 1U << 21U), 0x1p127F);
  if (coding.dtype == DType::f16 && largest < least_f16) power = largest >= 0.75F * least_f16 ? least_f16 : 0;
  const float scale = rounded_to(coding.dtype, std::max(power / power_of_two(coding.grid.greatest, 0), 0x1p-127F));
  return scale == 0 ? GroupScale{} : GroupScale{{scale}, scale};
}

GroupScale power_above(const Grid& grid, float largest) {
  const float scale = power_of_two(largest / grid.greatest, (1U << 23U) - 1);
  return {{scale == 0 ? 0 : 1 / scale, -0.0F}, scale};
}

GroupScale by_reciprocal(const Arithmetic& arithmetic, float largest) {
  // torch divides a number by a tensor in these two steps.
  float factor = 1 / largest * arithmetic.grid.greatest;
  if (std::isinf(factor)) factor = 1;
  float scale = 1 / factor;
  if (arithmetic.has_powers || arithmetic.has_exponents()) {
    const float least = arithmetic.scales == DType::f16 ? least_subnormal_f16 : least_f32;
    scale = std::exp2(std::ceil(std::log2(std::max(scale, least))));
    factor = 1 / scale;
  }
  return {{factor, -0.0F}, arithmetic.stores_reciprocal ? factor : scale};
}

/// llmcompressor's global scale divides, and ModelOpt's multiplies.
GroupScale under_global(const Arithmetic& arithmetic, const Coding& coding, float largest, float global) {
  const float reach = arithmetic.grid.greatest;
  if (arithmetic.quantiser == Quantiser::llmcompressor) {
    const float scale = rounded_to(e4m3_grid, global * rounded_to(coding.dtype, largest / reach));
    const float stored = scale == 0 ? 0.125F : scale;
    return {{stored / global}, stored};
  }
  const float scale = largest / (reach * global);
  const float stored = scale == 0 ? 1 : rounded_to(e4m3_grid, std::max(scale, least_subnormal_e4m3));
  return {{stored * global}, stored};
}

/// llmcompressor adds its zero point even where that is 0.
float symmetric_zero(const Arithmetic& arithmetic) {
  return arithmetic.quantiser == Quantiser::llmcompressor || !arithmetic.grid.is_float() ? 0.0F : -0.0F;
}

GroupScale by_range(const Arithmetic& arithmetic, const Coding& coding, Extremes group) {
  const Grid& grid = arithmetic.grid;
  const auto step = [&](float value) { return rounded_to(coding.working, value); };
  const float steps = grid.greatest - grid.least;
  float scale = 0;
  float zero = symmetric_zero(arithmetic);
  if (arithmetic.is_symmetric) {
    scale = rounded_to(arithmetic.scales, std::max(-group.least, group.greatest) / (steps / 2));
  } else {
    scale = rounded_to(arithmetic.scales, step(group.greatest - group.least) / steps);
    const float exact = step(grid.least - step(group.least / scale));
    zero = std::isnan(exact) ? 0 : std::nearbyint(std::clamp(exact, grid.least, grid.greatest));
  }
  if (arithmetic.stores_zeros_less_one && zero == grid.least) {
    scale = rounded_to(arithmetic.scales, group.greatest / (steps - 1));
    zero = grid.least + 1;
  }
  if (scale == 0) scale = epsilon_of(arithmetic.scales);
  return {{scale, zero}, scale};
}

GroupScale unchecked_scale(const Arithmetic& arithmetic, const Coding& coding, Extremes group, float global) {
  const float largest = std::max(std::fabs(group.least), std::fabs(group.greatest));
  if (arithmetic.has_global_scale()) return under_global(arithmetic, coding, largest, global);
  if (arithmetic.quantiser == Quantiser::triton) return power_above(arithmetic.grid, largest);
  if (arithmetic.quantiser == Quantiser::transformers) return by_reciprocal(arithmetic, largest);
  return arithmetic.has_exponents() ? nearest_power(coding, largest) : by_range(arithmetic, coding, group);
}

/// The least that a group's largest magnitude becomes, as a share of the grid's.
float least_reach(const Arithmetic& arithmetic) {
  const Grid& grid = arithmetic.grid;
  if (arithmetic.has_global_scale()) return 15.0F / 16;
  if (arithmetic.quantiser == Quantiser::llmcompressor && arithmetic.has_exponents())
    return 0.875F * power_of_two(grid.greatest, 0) / grid.greatest;
  return arithmetic.has_exponents() || arithmetic.has_powers ? 0.5F : 1;
}

}  // namespace

Coding coding_for(const Arithmetic& arithmetic, DType dtype) {
  const Quantiser quantiser = arithmetic.quantiser;
  // Beside scales of another float type, torch works in f32.
  const bool is_narrow =
      quantiser == Quantiser::llmcompressor && (arithmetic.scales == dtype || arithmetic.has_exponents());
  return {.grid = arithmetic.grid,
          .dtype = dtype,
          .working = is_narrow ? dtype : DType::f32,
          .multiplies = quantiser == Quantiser::transformers || quantiser == Quantiser::triton,
          .ties_away = quantiser == Quantiser::triton};
}

float global_scale(const Arithmetic& arithmetic, DType dtype, float largest) {
  if (arithmetic.quantiser != Quantiser::llmcompressor)
    return largest / global_range < least_f32 ? 1 : largest / global_range;
  const float scale = rounded_to(dtype, rounded_to(dtype, 1 / largest) * global_range);
  return std::isinf(scale) ? 1 : scale;
}

GroupScale scale_for(const Arithmetic& arithmetic, const Coding& coding, Extremes group, float global) {
  const GroupScale scale = unchecked_scale(arithmetic, coding, group, global);
  if (std::isinf(arithmetic.scales == DType::f16 ? rounded_to(DType::f16, scale.stored) : scale.stored))
    throw Error("the values of one group lie too far apart for scales in " + lower(name_of(arithmetic.scales)));
  return scale;
}

Rounding rounding_of(const Arithmetic& arithmetic) {
  const Grid& grid = arithmetic.grid;
  // What one rounding of a scale or a quotient can add, or those of f32 in all.
  const float slack = (is_convertible(arithmetic.scales) ? epsilon_of(arithmetic.scales) / 2 : 0) + 0x1p-20F;
  const float steps = grid.greatest - grid.least;
  Rounding rounding;
  if (grid.is_float()) {
    rounding.of_value = 1 / static_cast<float>((2 << grid.mantissa_bits) + 1) + slack;
    const float half_spacing = grid.least_normal / static_cast<float>(2 << grid.mantissa_bits);
    // Among the subnormals, the quotient has been rounded once already.
    const float subnormal_error = half_spacing + slack * grid.least_normal;
    rounding.of_largest = subnormal_error / (least_reach(arithmetic) * grid.greatest) * (1 + 0x1p-6F);
  } else {
    // With a zero point, the range, the scale, the zero and the sum are rounded too.
    rounding.of_largest = (1 + 2 * slack) / steps + (arithmetic.is_symmetric ? 1 : 7) * slack;
  }
  // Scales that are too small for their dtype lose their precision, or all of it.
  rounding.absolute = steps * (arithmetic.scales == DType::f16 ? least_subnormal_f16 / 2 : least_f32);
  if (arithmetic.quantiser == Quantiser::llmcompressor && !is_convertible(arithmetic.scales))
    rounding.absolute = arithmetic.has_exponents() ? least_f16 : steps * least_subnormal_f16;
  // This leaves room for a weight whose global scale comes from one that is 200 times as large.
  if (arithmetic.has_global_scale()) rounding.of_tensor = 0x1p-11F;
  return rounding;
}

}  // namespace shardwright::encodings
