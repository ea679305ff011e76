// Conversion between f32, bf16 and f16, rounding to nearest even as torch does.
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <shardwright/values.hpp>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardwright {
namespace {

constexpr std::uint16_t bf16_nan = 0x7FC0;
constexpr float infinity = std::numeric_limits<float>::infinity();

/// The least magnitude that rounds to infinity: halfway past the largest finite value.
constexpr float overflow_edge(DType dtype) {
  if (dtype == DType::f16) return 65520.0F;
  return dtype == DType::bf16 ? std::bit_cast<float>(0x7F7F8000U) : infinity;
}

template <class T>
T element(const std::byte* array, std::int64_t index) {
  T value;
  std::memcpy(&value, array + index * std::int64_t{sizeof value}, sizeof value);
  return value;
}

float from_f16(std::uint32_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16U;
  const std::uint32_t rest = half & 0x7FFFU;
  if (rest > 0x7C00U) return std::bit_cast<float>(sign | 0x7FC00000U | rest << 13U);
  // Shifted into place the exponent is 112 too small, for subnormals too.
  const float magnitude = rest == 0x7C00U ? infinity : std::bit_cast<float>(rest << 13U) * 0x1p112F;
  return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(magnitude));
}

std::uint32_t to_f16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = bits >> 16U & 0x8000U;
  const std::uint32_t rest = bits & 0x7FFFFFFFU;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7E00U | (rest >> 13U & 0x3FFU);
  if (magnitude >= overflow_edge(DType::f16)) return sign | 0x7C00U;
  if (magnitude < 0x1p-14F) return sign | static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  return sign | (rest - (112U << 23U) + 0xFFFU + (rest >> 13U & 1U)) >> 13U;
}

std::uint32_t to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return std::isnan(value) ? bf16_nan : (bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U;
}

float load(DType dtype, const std::byte* array, std::int64_t index) {
  if (dtype == DType::f32) return element<float>(array, index);
  const std::uint32_t bits = element<std::uint16_t>(array, index);
  return dtype == DType::f16 ? from_f16(bits) : std::bit_cast<float>(bits << 16U);
}

void store(DType dtype, std::byte* array, std::int64_t index, float value) {
  if (dtype == DType::f32) {
    std::memcpy(array + index * 4, &value, 4);
  } else {
    const auto bits = static_cast<std::uint16_t>(dtype == DType::f16 ? to_f16(value) : to_bf16(value));
    std::memcpy(array + index * 2, &bits, 2);
  }
}

/// An 8-bit float, leaving aside the codes for NaN and infinity.
double small_float(std::uint32_t code, std::uint32_t mantissa_bits, int bias) {
  const auto exponent = static_cast<int>((code & 0x7FU) >> mantissa_bits);
  const double fraction = std::ldexp(code & ((1U << mantissa_bits) - 1), -static_cast<int>(mantissa_bits));
  const double magnitude = exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  return (code & 0x80U) != 0 ? -magnitude : magnitude;
}

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2,f16c")))

template <DType dtype>
AVX2 __m256 load8(const std::byte* array, std::int64_t index) {
  if constexpr (dtype == DType::f32) return _mm256_loadu_ps(reinterpret_cast<const float*>(array + index * 4));
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(array + index * 2));
  if constexpr (dtype == DType::f16) return _mm256_cvtph_ps(halves);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

template <DType dtype>
AVX2 void store8(std::byte* array, std::int64_t index, __m256 values) {
  if constexpr (dtype == DType::f32) {
    _mm256_storeu_ps(reinterpret_cast<float*>(array + index * 4), values);
  } else if constexpr (dtype == DType::f16) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(array + index * 2), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  } else {
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i rounded =
        _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7FFF)), 16);
    const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    const __m256i wide = _mm256_blendv_epi8(rounded, _mm256_set1_epi32(bf16_nan), is_nan);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(array + index * 2),
                     _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
  }
}

/// The bits of each value's magnitude, which compare as the magnitudes do.
AVX2 __m256i magnitudes_of(__m256 values) {
  return _mm256_and_si256(_mm256_castps_si256(values), _mm256_set1_epi32(0x7FFFFFFF));
}

AVX2 __m256i at_least(__m256i magnitudes, float edge) {
  return _mm256_cmpgt_epi32(magnitudes, _mm256_set1_epi32(std::bit_cast<std::int32_t>(edge) - 1));
}

AVX2 int count_overflows(__m256 values, DType to) {
  const __m256i magnitudes = magnitudes_of(values);
  const __m256i over = _mm256_andnot_si256(at_least(magnitudes, infinity), at_least(magnitudes, overflow_edge(to)));
  return std::popcount(static_cast<unsigned>(_mm256_movemask_ps(_mm256_castsi256_ps(over))));
}

/// Converts `elements`, a multiple of 16, and counts those that overflow.
template <DType from, DType to>
AVX2 std::int64_t convert16(const std::byte* in, std::byte* out, std::int64_t elements) {
  std::int64_t overflowed = 0;
  for (std::int64_t i = 0; i < elements; i += 16) {
    const __m256 low = load8<from>(in, i);
    const __m256 high = load8<from>(in, i + 8);
    store8<to>(out, i, low);
    store8<to>(out, i + 8, high);
    if constexpr (to != DType::f32) {
      const __m256i largest = _mm256_max_epi32(magnitudes_of(low), magnitudes_of(high));
      if (_mm256_movemask_epi8(at_least(largest, overflow_edge(to))) != 0) [[unlikely]]
        overflowed += count_overflows(low, to) + count_overflows(high, to);
    }
  }
  return overflowed;
}

template <DType from>
auto converter_to(DType to) {
  if (to == DType::f32) return &convert16<from, DType::f32>;
  return to == DType::f16 ? &convert16<from, DType::f16> : &convert16<from, DType::bf16>;
}

auto converter(DType from, DType to) {
  if (from == DType::f32) return converter_to<DType::f32>(to);
  return from == DType::f16 ? converter_to<DType::f16>(to) : converter_to<DType::bf16>(to);
}
#endif

bool overflows(float value, DType to) { return std::isfinite(value) && std::fabs(value) >= overflow_edge(to); }

/// One element at a time: for other processors, and for the last few elements.
std::int64_t convert_scalar(DType from, std::span<const std::byte> in, DType to, std::span<std::byte> out) {
  std::int64_t overflowed = 0;
  for (std::int64_t i = 0, elements = std::ssize(in) * 8 / bits_of(from); i < elements; ++i) {
    const float value = load(from, in.data(), i);
    overflowed += overflows(value, to) ? 1 : 0;
    store(to, out.data(), i, value);
  }
  return overflowed;
}

}  // namespace

std::int64_t convert(DType from, std::span<const std::byte> in, DType to, std::span<std::byte> out) {
  std::int64_t overflowed = 0;
#ifdef __x86_64__
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2")) {
    const std::int64_t elements = std::ssize(in) * 8 / bits_of(from) / 16 * 16;
    overflowed = converter(from, to)(in.data(), out.data(), elements);
    in = in.subspan(static_cast<std::size_t>(bytes_of(from, elements)));
    out = out.subspan(static_cast<std::size_t>(bytes_of(to, elements)));
  }
#endif
  return overflowed + convert_scalar(from, in, to, out);
}

std::optional<double> number_at(DType dtype, const std::byte* array, std::int64_t index) {
  constexpr double nan = std::numeric_limits<double>::quiet_NaN();
  const std::uint32_t code = bits_of(dtype) == 8 ? element<std::uint8_t>(array, index) : 0;
  switch (dtype) {
    case DType::f32:
    case DType::f16:
    case DType::bf16:
      return load(dtype, array, index);
    case DType::f64:
      return element<double>(array, index);
    case DType::i64:
      return static_cast<double>(element<std::int64_t>(array, index));
    case DType::u64:
      return static_cast<double>(element<std::uint64_t>(array, index));
    case DType::i32:
      return element<std::int32_t>(array, index);
    case DType::u32:
      return element<std::uint32_t>(array, index);
    case DType::i16:
      return element<std::int16_t>(array, index);
    case DType::u16:
      return element<std::uint16_t>(array, index);
    case DType::i8:
      return element<std::int8_t>(array, index);
    case DType::u8:
    case DType::boolean:
      return code;
    case DType::f8_e5m2:
      return from_f16(code << 8U);
    case DType::f8_e4m3:
      return (code & 0x7FU) == 0x7FU ? nan : small_float(code, 3, 7);
    case DType::f8_e4m3fnuz:
      return code == 0x80U ? nan : small_float(code, 3, 8);
    case DType::f8_e5m2fnuz:
      return code == 0x80U ? nan : small_float(code, 2, 16);
    case DType::f8_e8m0:
      return code == 0xFFU ? nan : std::ldexp(1.0, static_cast<int>(code) - 127);
    default:
      return std::nullopt;
  }
}

}  // namespace shardwright
