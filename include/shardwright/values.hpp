// Reading a tensor of any size a little at a time, and its elements as numbers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <shardwright/dtype.hpp>
#include <shardwright/region.hpp>
#include <span>

namespace shardwright {

/// Boxes that cover a tensor in row-major order. Each is contiguous, and small enough to stay in cache.
class SHARDWRIGHT_API Bands {
 public:
  /// Two of these fit a core's L2 cache.
  static constexpr std::int64_t usual_bytes = 256 << 10;

  Bands(Shape shape, DType dtype, std::int64_t band_bytes = usual_bytes);

  std::int64_t size() const { return size_; }
  Region operator[](std::int64_t number) const;
  DType dtype() const { return dtype_; }
  std::int64_t total_bytes() const { return bytes_of(dtype_, count(shape_)); }

 private:
  Shape shape_;
  DType dtype_;
  /// A band takes `step_` indices of this dim, one of each dim before it, and all of those after.
  std::size_t dim_ = 0;
  std::int64_t step_ = 1;
  std::int64_t size_ = 1;
};

/// What torch and config.json call f32, f16 or bf16.
inline const char* torch_name(DType dtype) {
  if (dtype == DType::f32) return "float32";
  return dtype == DType::f16 ? "float16" : "bfloat16";
}

constexpr bool is_convertible(DType dtype) {
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16;
}

/// Between those three, rounding to nearest even. Returns how many finite values became infinite. Uses vector
/// instructions if the processor has them. `in` may be the end of `out`.
SHARDWRIGHT_API std::int64_t convert(DType from, std::span<const std::byte> in, DType to, std::span<std::byte> out);

/// An element as a number, for reporting differences. Nothing for complex and sub-byte types.
SHARDWRIGHT_API std::optional<double> number_at(DType dtype, const std::byte* array, std::int64_t index);

}  // namespace shardwright
