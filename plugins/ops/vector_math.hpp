// Loops that compilers turn into vector instructions.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

// Builds a function for several generations of processor; the loader picks one. Sanitizers start too late for that.
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12 && !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VECTORISED
#endif

namespace shardwright::ops {

/// e^x to within two units in the last place, without the branches that keep std::exp scalar. NaN stays NaN.
[[gnu::always_inline]] inline float exponential(float x) {
  x = x < -87.0F ? -87.0F : x;
  x = x > 88.0F ? 88.0F : x;
  // Adding 1.5 × 2^23 rounds to a whole number, and leaves it in the low bits.
  const float shifted = x * 1.44269504F + 12582912.0F;
  const float n = shifted - 12582912.0F;
  const float r = x - n * 0.693359375F + n * 2.12194440e-4F;
  const float series =
      1 + r * (1 + r * (1.0F / 2 +
                        r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)))))));
  return series * std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127U) << 23U);
}

struct Normaliser {
  float largest;
  float sum;
};

/// Softmax in place.
[[maybe_unused]] VECTORISED static Normaliser softmax(float* values, std::int64_t size) {
  float largest = -std::numeric_limits<float>::infinity();
#pragma omp simd reduction(max : largest)
  for (std::int64_t i = 0; i < size; ++i) largest = values[i] > largest ? values[i] : largest;
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::int64_t i = 0; i < size; ++i) {
    // Weights this small add nothing, and would slow the next product by turning subnormal.
    const float gap = values[i] - largest;
    const float weight = exponential(gap);
    values[i] = gap < -60.0F ? 0.0F : weight;
    sum += values[i];
  }
  const float share = 1 / sum;
  for (std::int64_t i = 0; i < size; ++i) values[i] *= share;
  return {largest, sum};
}

}  // namespace shardwright::ops
