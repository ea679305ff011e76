// How each quantiser chooses a group's scale, step for step, since one rounding more or less changes the bytes.
#pragma once

#include <shardwright/encoding.hpp>

#include "codes.hpp"

namespace shardwright::encodings {

/// Whose arithmetic is followed.
enum class Quantiser : std::uint8_t {
  /// It works in the weight's own dtype.
  llmcompressor,
  /// The same steps in f32, as ModelOpt, FBGEMM and GPTQ's rounding to nearest take them.
  plain,
  /// Its FP8 quantiser multiplies by the reciprocal of the scale.
  transformers,
  /// The kernels with which transformers packs gpt-oss.
  triton,
};

struct Arithmetic {
  Quantiser quantiser = Quantiser::plain;
  Grid grid;
  /// As they are stored. Bytes are exponents, and FP8 scales are relative to a global one.
  DType scales = DType::f32;
  bool is_symmetric = true;
  /// Whether scales are powers of two even though they are stored as floats.
  bool has_powers = false;
  /// Whether what is stored is the reciprocal of the scale.
  bool stores_reciprocal = false;
  /// The lowest zero point then cannot be stored, and is avoided.
  bool stores_zeros_less_one = false;

  bool has_exponents() const { return scales == DType::u8 || scales == DType::f8_e8m0; }
  bool has_global_scale() const { return scales == DType::f8_e4m3; }
};

struct GroupScale {
  Scaling scaling;
  /// A value of the scales' dtype.
  float stored = 1;
};

/// For a weight of this dtype.
Coding coding_for(const Arithmetic& arithmetic, DType dtype);
/// As it is stored, from the largest magnitude that it serves.
float global_scale(const Arithmetic& arithmetic, DType dtype, float largest);
/// Throws if the scale is beyond its dtype.
GroupScale scale_for(const Arithmetic& arithmetic, const Coding& coding, Extremes group, float global);
/// For weights of any dtype. It leaves `group` empty.
Rounding rounding_of(const Arithmetic& arithmetic);

}  // namespace shardwright::encodings
