// How one weight is stored as small numbers with scales, whichever program wrote it:
//
//   weight = (value - zero) × scale, with a zero and a scale for each group of elements
//
// It travels in `Packing::attributes`.
#pragma once

#include <array>
#include <optional>
#include <shardwright/encoding.hpp>

namespace shardwright::encodings {

struct Form {
  /// The places of the tensors that every such packing has.
  static constexpr std::size_t values = 0;
  static constexpr std::size_t scales = 1;

  /// Floats of 8 bits are of their tensor's dtype, those of 6 are E2M3, and those of 4 are E2M1.
  bool is_float = true;
  std::int64_t bits = 8;
  /// Whether the values are a stream of `bits`-wide fields, lowest first. Otherwise each has a byte.
  bool is_packed = false;
  /// Whether that stream runs down the columns, and not along the rows.
  bool packs_columns = false;
  /// Whether packed integers are stored plus 2^(bits - 1). Otherwise they are two's complement.
  bool is_offset = false;
  bool is_symmetric = true;
  /// The rows and columns that share a scale. 0 is all of them.
  std::array<std::int64_t, 2> group{};
  /// Scales of the dtypes u8 and f8_e8m0 are exponents, plus 127. Others may be powers of two as well.
  bool has_power_scales = false;
  bool scales_divide = false;
  /// Whether the scales are divided by the global scale, and not multiplied.
  bool global_divides = false;

  // The places of the tensors that it may have.
  /// Shaped as the scales are; or, if of i32, packed down the columns as offset integers.
  std::optional<std::size_t> zeros{};
  /// One f32 for the whole matrix.
  std::optional<std::size_t> global{};
  /// The group of each column.
  std::optional<std::size_t> order{};
  /// The weight's shape.
  std::optional<std::size_t> shape{};
  /// What the quantised model multiplies each input by.
  std::optional<std::size_t> input_factors{};

  bool operator==(const Form&) const = default;
};

Data attributes_of(const Form& form);
Form form_of(const Packing& packing);

}  // namespace shardwright::encodings
