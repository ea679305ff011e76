// Adds the product of two thin matrices to rows of floats.
//
// Not by BLAS, which rounds differently by the size of a product and by the processor: the bytes written must depend on
// neither. So each element's terms are multiplied and added in order, with no fused multiply-add.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "../ops/vector_math.hpp"

namespace shardwright::lora {

/// Four rows of two vectors are eight sums, which stay in registers.
inline constexpr std::size_t block_rows = 4;
inline constexpr std::size_t lanes = 8;
inline constexpr std::size_t panel_width = 2 * lanes;
using Lanes = float __attribute__((vector_size(lanes * sizeof(float))));

/// From [columns, rank] to [panel, rank, panel_width], so that a block reads consecutive floats. Zeros fill the last.
inline std::vector<float> in_panels(const std::vector<float>& factor, std::size_t rank) {
  const std::size_t columns = factor.size() / rank;
  std::vector<float> panels((columns + panel_width - 1) / panel_width * panel_width * rank);
  for (std::size_t c = 0; c < columns; ++c) {
    for (std::size_t r = 0; r < rank; ++r)
      panels[(c / panel_width * rank + r) * panel_width + c % panel_width] = factor[c * rank + r];
  }
  return panels;
}

template <std::size_t height>
[[gnu::always_inline]] inline void add_block(const float* left, const float* panel, std::size_t rank, float scale,
                                             float* const* rows, std::size_t column, std::size_t width) {
  std::array<Lanes, 2 * height> sums{};
  for (std::size_t r = 0; r < rank; ++r, panel += panel_width) {
    Lanes low;
    Lanes high;
    std::memcpy(&low, panel, sizeof low);
    std::memcpy(&high, panel + lanes, sizeof high);
#pragma GCC unroll 4
    for (std::size_t h = 0; h < height; ++h) {
      sums[2 * h] += left[h * rank + r] * low;
      sums[2 * h + 1] += left[h * rank + r] * high;
    }
  }
#pragma GCC unroll 8
  for (std::size_t v = 0; v < 2 * height; ++v) {
    const Lanes change = scale * sums[v];
    const std::size_t first = v % 2 * lanes;
    float* const row = rows[v / 2] + column;
    if (width == panel_width) {
      Lanes values;
      std::memcpy(&values, row + first, sizeof values);
      values += change;
      std::memcpy(row + first, &values, sizeof values);
    } else {
      for (std::size_t c = first; c < std::min(width, first + lanes); ++c) row[c] += change[c - first];
    }
  }
}

/// rows[i][j] += scale × Σ left[i, r] × right[j, r], where `panels` is in_panels(right).
VECTORISED static void add_product(const float* left, const float* panels, std::size_t rank, float scale,
                                   std::span<float* const> rows, std::size_t columns) {
  // The panels of one stretch of columns stay in the cache while the rows go by.
  constexpr std::size_t cached_floats = 32 << 10;
  const std::size_t stretch = std::max<std::size_t>(1, cached_floats / rank / panel_width) * panel_width;
  for (std::size_t begin = 0; begin < columns; begin += stretch) {
    const std::size_t end = std::min(columns, begin + stretch);
    std::size_t i = 0;
    for (; i + block_rows <= rows.size(); i += block_rows) {
      for (std::size_t c = begin; c < end; c += panel_width)
        add_block<block_rows>(left + i * rank, panels + c * rank, rank, scale, &rows[i], c,
                              std::min(panel_width, end - c));
    }
    for (; i < rows.size(); ++i) {
      for (std::size_t c = begin; c < end; c += panel_width)
        add_block<1>(left + i * rank, panels + c * rank, rank, scale, &rows[i], c, std::min(panel_width, end - c));
    }
  }
}

}  // namespace shardwright::lora
