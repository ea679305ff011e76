// Whether a quantised weight is its original, rounded to nearest.
#pragma once

#include "commands/check/pairs.hpp"

namespace shardwright {

/// Half the distance between neighbouring values of a dtype: as a share of their power of two, and near zero.
inline float half_step(DType dtype) { return dtype == DType::bf16 ? 0x1p-8F : dtype == DType::f16 ? 0x1p-11F : 0.0F; }
inline float least_half_step(DType dtype) {
  return dtype == DType::bf16 ? 0x1p-134F : dtype == DType::f16 ? 0x1p-25F : 0.0F;
}

/// For the pairs that are `quantised`, counts the elements that lie further from the original than rounding takes them.
void compare_quantised(std::vector<Pair>& pairs, Work& work);

}  // namespace shardwright
