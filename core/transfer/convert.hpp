// Conversion between f32, bf16 and f16, rounding to nearest even as torch does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <shardwright/dtype.hpp>
#include <shardwright/values.hpp>
#include <span>

namespace shardwright {

/// convert(), one element at a time: for other processors, and for the last few elements.
std::int64_t convert_scalar(DType from, std::span<const std::byte> in, DType to, std::span<std::byte> out);

}  // namespace shardwright
