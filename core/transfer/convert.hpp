// Conversion between f32, bf16 and f16, rounding to nearest even as torch does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <shardwright/dtype.hpp>
#include <span>

namespace shardwright {

/// What torch and config.json call f32, f16 or bf16.
inline const char* torch_name(DType dtype) {
  if (dtype == DType::f32) return "float32";
  return dtype == DType::f16 ? "float16" : "bfloat16";
}

constexpr bool is_convertible(DType dtype) {
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16;
}

/// Returns how many finite values became infinite. Uses vector instructions if the processor has them.
/// `in` may be the end of `out`.
std::int64_t convert(DType from, std::span<const std::byte> in, DType to, std::span<std::byte> out);

/// The same, one element at a time: for other processors, and for the last few elements.
std::int64_t convert_scalar(DType from, std::span<const std::byte> in, DType to, std::span<std::byte> out);

/// An element as a number, for reporting differences. Nothing for complex and sub-byte types.
std::optional<double> number_at(DType dtype, const std::byte* array, std::int64_t index);

}  // namespace shardwright
