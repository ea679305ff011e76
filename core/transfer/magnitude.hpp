// The largest magnitude among floats, at the speed of reading them.
#pragma once

#include <cstddef>
#include <shardwright/dtype.hpp>
#include <span>

namespace shardwright {

/// Of f32, bf16 or f16 values. It is finite only if they all are.
float largest_magnitude(DType dtype, std::span<const std::byte> values);

}  // namespace shardwright
