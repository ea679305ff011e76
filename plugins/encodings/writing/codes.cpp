#include "codes.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardwright::encodings {
namespace {

constexpr std::uint32_t exponent_mask = 0x7F800000U;
constexpr int f32_mantissa_bits = 23;
constexpr Grid f16_grid{16, 10, -65504, 65504, 0x1p-14F};

std::uint32_t raw(float value) { return std::bit_cast<std::uint32_t>(value); }

/// A power of two whose last bit is worth the grid's spacing at `magnitude`. Adding the two therefore rounds to the
/// grid, ties to even, and leaves the number of steps in the low bits.
float anchor_for(const Grid& grid, float magnitude) {
  const std::uint32_t binade = std::max(raw(magnitude) & exponent_mask, raw(grid.least_normal));
  return std::bit_cast<float>(binade + ((f32_mantissa_bits - grid.mantissa_bits) << f32_mantissa_bits));
}

template <DType dtype>
float load(const std::byte* row, std::int64_t index) {
  if constexpr (dtype == DType::f32) {
    float value = 0;
    std::memcpy(&value, row + index * 4, 4);
    return value;
  }
  std::uint16_t half = 0;
  std::memcpy(&half, row + index * 2, 2);
  if constexpr (dtype == DType::bf16) return std::bit_cast<float>(std::uint32_t{half} << 16U);
  // Shifted into place the exponent is 112 too small, for subnormals too.
  return std::bit_cast<float>((half & 0x8000U) << 16U | (half & 0x7FFFU) << 13U) * 0x1p112F;
}

template <DType dtype>
void observe_plainly(const std::byte* row, std::int64_t begin, std::int64_t end, Extremes& group) {
  for (std::int64_t i = begin; i < end; ++i) {
    const float value = load<dtype>(row, i);
    group = {std::min(group.least, value), std::max(group.greatest, value)};
  }
}

template <DType dtype>
void encode_plainly(const Coding& coding, const std::byte* row, std::int64_t begin, std::int64_t end, Scaling group,
                    std::uint8_t* codes) {
  for (std::int64_t i = begin; i < end; ++i) {
    const float value = load<dtype>(row, i);
    const float scaled = rounded_to(coding.working, coding.multiplies ? value * group.factor : value / group.factor);
    codes[i] = code_of(coding, rounded_to(coding.working, scaled + group.zero));
  }
}

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2,f16c")))

constexpr std::int64_t at_once = 16;

template <DType dtype>
AVX2 __m256 load8(const std::byte* row, std::int64_t index) {
  if constexpr (dtype == DType::f32) return _mm256_loadu_ps(reinterpret_cast<const float*>(row + index * 4));
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(row + index * 2));
  if constexpr (dtype == DType::f16) return _mm256_cvtph_ps(halves);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

AVX2 __m256i all(std::uint32_t bits) { return _mm256_set1_epi32(static_cast<int>(bits)); }

template <DType dtype>
AVX2 __m256 rounded8(__m256 values) {
  if constexpr (dtype == DType::f32) return values;
  if constexpr (dtype == DType::f16) return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), all(1));
  return _mm256_castsi256_ps(
      _mm256_and_si256(_mm256_add_epi32(_mm256_add_epi32(bits, odd), all(0x7FFF)), all(0xFFFF0000U)));
}

AVX2 float greatest_of(__m256 values) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

template <DType dtype>
AVX2 void observe_widely(const std::byte* row, std::int64_t columns, std::int64_t width, std::span<Extremes> groups) {
  std::int64_t i = 0;
  for (Extremes& group : groups) {
    const std::int64_t end = std::min(columns, i + width);
    __m256 least = _mm256_set1_ps(group.least);
    __m256 greatest = _mm256_set1_ps(group.greatest);
    for (; i + at_once <= end; i += at_once) {
      const __m256 low = load8<dtype>(row, i);
      const __m256 high = load8<dtype>(row, i + 8);
      least = _mm256_min_ps(least, _mm256_min_ps(low, high));
      greatest = _mm256_max_ps(greatest, _mm256_max_ps(low, high));
    }
    group = {-greatest_of(_mm256_sub_ps(_mm256_setzero_ps(), least)), greatest_of(greatest)};
    if (i < end) observe_plainly<dtype>(row, i, end, group);
    i = end;
  }
}

/// As code_of(), for eight integers.
template <DType working>
AVX2 __m256i integer_codes(const Coding& coding, __m256 scaled, float zero) {
  if (raw(zero) != 0) scaled = rounded8<working>(_mm256_add_ps(scaled, _mm256_set1_ps(zero)));
  const __m256 within =
      _mm256_min_ps(_mm256_max_ps(scaled, _mm256_set1_ps(coding.grid.least)), _mm256_set1_ps(coding.grid.greatest));
  return _mm256_and_si256(_mm256_add_epi32(_mm256_cvtps_epi32(within), all(coding.offset)), all(0xFF));
}

/// As code_of(), for eight floats. Their zero is 0 or -0.
template <int bits>
AVX2 __m256i float_codes(bool ties_away, __m256 scaled, float zero) {
  constexpr Grid grid = bits == e4m3_grid.bits ? e4m3_grid : e2m1_grid;
  constexpr int dropped = f32_mantissa_bits - grid.mantissa_bits;
  const __m256i value = _mm256_castps_si256(_mm256_add_ps(scaled, _mm256_set1_ps(zero)));
  const __m256i magnitude = _mm256_or_si256(
      _mm256_min_epi32(_mm256_and_si256(value, all(0x7FFFFFFFU)), all(raw(grid.greatest))), all(ties_away ? 1 : 0));
  const __m256i binade = _mm256_max_epi32(_mm256_and_si256(magnitude, all(exponent_mask)), all(raw(grid.least_normal)));
  const __m256i anchor = _mm256_add_epi32(binade, all(dropped << f32_mantissa_bits));
  const __m256 sum = _mm256_add_ps(_mm256_castsi256_ps(magnitude), _mm256_castsi256_ps(anchor));
  const __m256i steps = _mm256_sub_epi32(_mm256_castps_si256(sum), anchor);
  const __m256i below = _mm256_srli_epi32(_mm256_sub_epi32(binade, all(raw(grid.least_normal))), dropped);
  return _mm256_or_si256(_mm256_add_epi32(steps, below), _mm256_slli_epi32(_mm256_srli_epi32(value, 31), bits - 1));
}

/// `float_bits` is 0 for integers.
template <DType working, int float_bits>
AVX2 __m256i codes8(const Coding& coding, __m256 values, Scaling group) {
  const __m256 factor = _mm256_set1_ps(group.factor);
  const __m256 scaled =
      rounded8<working>(coding.multiplies ? _mm256_mul_ps(values, factor) : _mm256_div_ps(values, factor));
  if constexpr (float_bits == 0) {
    return integer_codes<working>(coding, scaled, group.zero);
  } else {
    return float_codes<float_bits>(coding.ties_away, scaled, group.zero);
  }
}

template <DType dtype, DType working, int float_bits>
AVX2 __attribute__((flatten)) void encode_widely(const Coding& shared, const std::byte* row, std::int64_t width,
                                                 std::span<const Scaling> groups, std::span<std::uint8_t> codes) {
  // No store of a code can change a copy, so the constants stay in registers.
  const Coding coding = shared;
  std::int64_t i = 0;
  for (const Scaling group : groups) {
    const std::int64_t end = std::min<std::int64_t>(std::ssize(codes), i + width);
    for (; i + at_once <= end; i += at_once) {
      const __m256i halves = _mm256_packus_epi32(codes8<working, float_bits>(coding, load8<dtype>(row, i), group),
                                                 codes8<working, float_bits>(coding, load8<dtype>(row, i + 8), group));
      const __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(&codes[i]), _mm_shuffle_epi32(bytes, _MM_SHUFFLE(3, 1, 2, 0)));
    }
    if (i < end) encode_plainly<dtype>(shared, row, i, end, group, codes.data());
    i = end;
  }
}

template <DType dtype, DType working>
auto wide_encoder(const Grid& grid) {
  if (!grid.is_float()) return &encode_widely<dtype, working, 0>;
  return grid.bits == e4m3_grid.bits ? &encode_widely<dtype, working, e4m3_grid.bits>
                                     : &encode_widely<dtype, working, e2m1_grid.bits>;
}
#endif

template <DType dtype>
void observe_as(const std::byte* row, std::int64_t columns, std::int64_t width, std::span<Extremes> groups) {
#ifdef __x86_64__
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2")) return observe_widely<dtype>(row, columns, width, groups);
#endif
  for (std::int64_t g = 0; g < std::ssize(groups); ++g)
    observe_plainly<dtype>(row, g * width, std::min(columns, (g + 1) * width), groups[g]);
}

template <DType dtype>
void encode_as(const Coding& coding, const std::byte* row, std::int64_t width, std::span<const Scaling> groups,
               std::span<std::uint8_t> codes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    const auto encoder = coding.working == dtype ? wide_encoder<dtype, dtype>(coding.grid)
                                                 : wide_encoder<dtype, DType::f32>(coding.grid);
    return encoder(coding, row, width, groups, codes);
  }
#endif
  for (std::int64_t g = 0; g < std::ssize(groups); ++g) {
    const std::int64_t end = std::min<std::int64_t>(std::ssize(codes), (g + 1) * width);
    encode_plainly<dtype>(coding, row, g * width, end, groups[g], codes.data());
  }
}

}  // namespace

float rounded_to(const Grid& grid, float value) {
  const float magnitude = std::min(std::fabs(value), grid.greatest);
  const float anchor = anchor_for(grid, magnitude);
  return std::copysign(magnitude + anchor - anchor, value);
}

float rounded_to(DType dtype, float value) {
  if (dtype == DType::f32 || std::isnan(value)) return value;
  if (dtype == DType::bf16)
    return std::bit_cast<float>((raw(value) + 0x7FFFU + (raw(value) >> 16U & 1U)) & 0xFFFF0000U);
  return std::fabs(value) < 65520 ? rounded_to(f16_grid, value) : value * std::numeric_limits<float>::infinity();
}

std::uint8_t code_of(const Coding& coding, float value) {
  const Grid& grid = coding.grid;
  if (!grid.is_float())
    return static_cast<std::uint8_t>(std::lrint(std::clamp(value, grid.least, grid.greatest)) + coding.offset);
  // With its last bit set, a tie is one no longer.
  const auto magnitude =
      std::bit_cast<float>(raw(std::min(std::fabs(value), grid.greatest)) | (coding.ties_away ? 1 : 0));
  const float anchor = anchor_for(grid, magnitude);
  const std::uint32_t steps = raw(magnitude + anchor) - raw(anchor);
  const std::uint32_t below = (raw(anchor) - raw(anchor_for(grid, 0))) >> (f32_mantissa_bits - grid.mantissa_bits);
  return static_cast<std::uint8_t>((steps + below) | raw(value) >> 31U << (grid.bits - 1));
}

void observe(DType dtype, const std::byte* row, std::int64_t columns, std::int64_t width, std::span<Extremes> groups) {
  if (dtype == DType::f32) return observe_as<DType::f32>(row, columns, width, groups);
  (dtype == DType::f16 ? observe_as<DType::f16> : observe_as<DType::bf16>)(row, columns, width, groups);
}

void encode(const Coding& coding, const std::byte* row, std::int64_t width, std::span<const Scaling> groups,
            std::span<std::uint8_t> codes) {
  if (coding.dtype == DType::f32) return encode_as<DType::f32>(coding, row, width, groups, codes);
  (coding.dtype == DType::f16 ? encode_as<DType::f16> : encode_as<DType::bf16>)(coding, row, width, groups, codes);
}

}  // namespace shardwright::encodings
