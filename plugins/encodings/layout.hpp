// The names, dtypes and shapes that a writer gives the tensors of a Form.
#pragma once

#include "form.hpp"

namespace shardwright::encodings {

/// An ending follows the weight's name. Where a checkpoint has a tensor in another usual spelling, dtype or shape, its
/// own holds.
struct Layout {
  /// With no places.
  Form form{};
  DType value_dtype = DType::f8_e4m3;
  std::string value_ending{};
  DType scale_dtype = DType::f32;
  std::string scale_ending = "_scale";
  /// Whether dims of size 1 are left off the end of the scales' shape. Otherwise one scale for all has the shape [1].
  bool squeezes_scales = false;
  /// Empty if there is no global scale.
  std::string global_ending{};
  bool has_order = false;
  bool has_shape = false;
  bool takes_input_factors = false;
  /// Named within the weight's module. A checkpoint's own are found without this.
  std::vector<TensorHeader> for_activations{};
  /// As `Packing::dims`.
  std::vector<std::string> dims{};

  bool operator==(const Layout&) const = default;
};

/// With `stored`, the weight's shape follows from the stored values, and the result may name tensors that are not
/// there.
Packing packed_as(const Layout& layout, const TensorHeader& weight, const Encoding::Find& stored);

/// FP8 with f32 scales.
Layout fp8_layout(std::int64_t rows, std::int64_t columns);
/// Floats of 4, 6 or 8 bits, with an exponent for each group of a row.
Layout microscaled_layout(std::int64_t bits, std::int64_t group = 32);
/// Floats of 4 bits, with an FP8 scale for each group of a row, and a global one.
Layout nvfp4_layout(std::int64_t group, const std::string& global_ending, bool global_divides);

}  // namespace shardwright::encodings
