// The element types of safetensors.
#pragma once

#include <cstdint>
#include <optional>
#include <shardwright/export.hpp>
#include <string_view>

namespace shardwright {

// clang-format off
enum class DType : std::uint8_t {
  f64, i64, u64, c64, f32, i32, u32, f16, bf16, i16, u16, boolean, i8, u8,
  f8_e4m3, f8_e5m2, f8_e8m0, f8_e4m3fnuz, f8_e5m2fnuz, f6_e2m3, f6_e3m2, f4,
};
// clang-format on

SHARDWRIGHT_API int bits_of(DType dtype);

/// The name in a safetensors header, such as "BF16".
SHARDWRIGHT_API std::string_view name_of(DType dtype);

/// Reads a safetensors name or a usual spelling ("bfloat16", "fp16"), in any letter case.
SHARDWRIGHT_API std::optional<DType> parse_dtype(std::string_view name);

/// The size of `elements` packed elements. Throws if that overflows or is not a whole number of bytes.
SHARDWRIGHT_API std::int64_t bytes_of(DType dtype, std::int64_t elements);

}  // namespace shardwright
