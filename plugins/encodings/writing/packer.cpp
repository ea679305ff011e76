#include "packer.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <shardwright/checked.hpp>
#include <shardwright/values.hpp>
#include <utility>

namespace shardwright::encodings {
namespace {

using Codes = std::vector<std::uint8_t>;

bool runs_along(const Packing::Tensor& tensor, std::size_t dim) {
  return std::ranges::find(tensor.dims, static_cast<int>(dim), &PackedDim::dim) != tensor.dims.end();
}

/// The sizes of a group along each of the weight's dims. 0 is all of one.
Shape group_of(const Recipe& recipe, const Packing& packing, std::size_t rank) {
  Shape group(rank);
  for (const PackedDim& along : packing.tensors[recipe.scales].dims) {
    if (along.dim != PackedDim::nothing) group[along.dim] = along.elements;
  }
  if (recipe.group_size > 0) group.back() = recipe.group_size;
  return group;
}

/// Lays codes of `bits` end to end, the first in the lowest bits. What they leave of `out` is cleared.
void pack_bits(std::span<const std::uint8_t> codes, int bits, std::span<std::byte> out) {
  std::size_t done = 0;
  std::size_t at = 0;
  if (bits == 8) {
    std::memcpy(out.data(), codes.data(), codes.size());
    done = at = codes.size();
  }
  // A loop of a fixed length becomes vector instructions on any processor.
  for (constexpr std::size_t pairs = 16; bits == 4 && done + 2 * pairs <= codes.size();
       done += 2 * pairs, at += pairs) {
    std::array<std::uint16_t, pairs> wide{};
    std::array<std::uint8_t, pairs> narrow{};
    std::memcpy(wide.data(), &codes[done], sizeof wide);
    for (std::size_t i = 0; i < pairs; ++i) narrow[i] = static_cast<std::uint8_t>(wide[i] | wide[i] >> 4U);
    std::memcpy(&out[at], narrow.data(), pairs);
  }
  std::uint32_t pending = 0;
  for (int held = 0; at < out.size(); held -= 8, pending >>= 8U) {
    for (; held < 8; held += bits) pending |= done < codes.size() ? std::uint32_t{codes[done++]} << held : 0;
    out[at++] = static_cast<std::byte>(pending);
  }
}

template <class Element>
std::vector<std::byte> transposed(const Array& weight) {
  constexpr std::int64_t size = sizeof(Element);
  constexpr std::int64_t rows_together = 16;
  const std::int64_t columns = weight.shape.back();
  const std::int64_t rows = count(weight.shape) / columns;
  std::vector<std::byte> turned(weight.bytes().size());
  for (std::int64_t first = 0; first < rows; first += rows_together) {
    for (std::int64_t c = 0; c < columns; ++c) {
      for (std::int64_t r = first; r < std::min(rows, first + rows_together); ++r)
        std::memcpy(&turned[(c * rows + r) * size], weight.data + (r * columns + c) * size, size);
    }
  }
  return turned;
}

/// One box of a weight, as a matrix whose groups run along its rows.
class Box {
 public:
  Box(const Recipe& recipe, const Packing& packing, const Array& weight, const std::vector<Array>& packed)
      : recipe_(recipe),
        packing_(packing),
        weight_(weight),
        packed_(packed),
        coding_(coding_for(recipe.arithmetic, weight.dtype)),
        row_dim_(weight.shape.size() - 2),
        column_dim_(row_dim_ + 1),
        values_(weight.data) {
    const Shape group = group_of(recipe, packing, weight.shape.size());
    if (group[column_dim_] == 1 && group[row_dim_] != 1) {
      turned_ = weight.dtype == DType::f32 ? transposed<float>(weight) : transposed<std::uint16_t>(weight);
      values_ = turned_.data();
      std::swap(row_dim_, column_dim_);
    }
    rows_ = weight.shape[row_dim_];
    columns_ = weight.shape[column_dim_];
    height_ = group[row_dim_] == 0 ? rows_ : group[row_dim_];
    width_ = group[column_dim_] == 0 ? columns_ : std::min(columns_, group[column_dim_]);
    is_one_group_ = group[row_dim_] == 0 && group[column_dim_] == 0;
    across_ = ceil_divide(columns_, width_);
    coding_.offset = offset_in(0);
  }

  void pack(float largest) && {
    const float global = recipe_.global_scale ? global_scale(recipe_.arithmetic, weight_.dtype, largest) : 1;
    const std::int64_t row_bytes = bytes_of(weight_.dtype, columns_);
    // Codes go straight to their row if the values are stored row by row. Otherwise they wait for the other rows.
    const std::int64_t unit = bytes_of(packed_.front().dtype, 1);
    const std::int64_t line = ceil_divide(columns_ * bits_in(0), 8 * unit) * unit;
    const bool is_by_row = !recipe_.is_interleaved && stride(0, row_dim_) * unit == line;
    Codes codes(is_by_row ? columns_ : rows_ * columns_);
    std::vector<Extremes> extremes(across_);
    std::vector<Scaling> scalings(across_);
    for (std::int64_t first = 0; first < rows_; first += height_) {
      const std::int64_t last = std::min(rows_, first + height_);
      std::ranges::fill(extremes, Extremes{0, is_one_group_ ? largest : 0});
      for (std::int64_t r = first; r < last && !is_one_group_; ++r)
        observe(weight_.dtype, values_ + r * row_bytes, columns_, width_, extremes);
      for (std::int64_t g = 0; g < across_; ++g) scalings[g] = choose(extremes[g], global);
      for (std::int64_t r = first; r < last; ++r) {
        const auto row = std::span(codes).subspan(is_by_row ? 0 : r * columns_, columns_);
        encode(coding_, values_ + r * row_bytes, width_, scalings, row);
        if (is_by_row) pack_bits(row, bits_in(0), {packed_.front().data + r * line, static_cast<std::size_t>(line)});
      }
    }
    if (!is_by_row) put_codes(0, codes, columns_, recipe_.is_interleaved);
    put_scales(recipe_.scales, scales_, across_);
    if (recipe_.global_scale) put_scales(*recipe_.global_scale, {global}, 1);
    if (recipe_.zeros) put_zeros(*recipe_.zeros);
    if (recipe_.shape) put_integers(*recipe_.shape, weight_.global_shape);
    if (recipe_.groups) put_groups(*recipe_.groups);
  }

 private:
  /// Integers in words are packed, and start from 0. In bytes they have one each, and a sign.
  bool has_words(std::size_t t) const { return packed_[t].dtype == DType::i32; }
  int offset_in(std::size_t t) const { return has_words(t) ? 1 << (coding_.grid.bits - 1) : 0; }
  int bits_in(std::size_t t) const { return has_words(t) || coding_.grid.is_float() ? coding_.grid.bits : 8; }

  Scaling choose(Extremes group, float global) {
    const GroupScale scale = scale_for(recipe_.arithmetic, coding_, group, global);
    scales_.push_back(scale.stored);
    if (recipe_.zeros) {
      const int offset = offset_in(*recipe_.zeros) - (recipe_.arithmetic.stores_zeros_less_one ? 1 : 0);
      zeros_.push_back(static_cast<std::uint8_t>(static_cast<int>(scale.scaling.zero) + offset));
    }
    return scale.scaling;
  }

  /// In elements of a packed tensor, along one of the weight's dims. 0 if it does not run along that.
  std::int64_t stride(std::size_t t, std::size_t dim) const {
    std::int64_t elements = 1;
    for (std::size_t d = packed_[t].shape.size(); d-- > 0; elements *= packed_[t].shape[d]) {
      const int along = packing_.tensors[t].dims[d].dim;
      const bool is_unsaid = recipe_.group_size > 0 && along == PackedDim::nothing && dim == column_dim_;
      if (along == static_cast<int>(dim) || is_unsaid) return elements;
    }
    return 0;
  }

  /// A matrix of codes, packed along its rows or down its columns.
  void put_codes(std::size_t t, const Codes& codes, std::int64_t columns, bool is_downwards) const {
    const std::int64_t rows = std::ssize(codes) / columns;
    const std::int64_t unit = bytes_of(packed_[t].dtype, 1);
    const std::int64_t along = stride(t, is_downwards ? row_dim_ : column_dim_) * unit;
    const std::int64_t between = stride(t, is_downwards ? column_dim_ : row_dim_) * unit;
    Codes gathered(recipe_.is_interleaved ? ceil_divide(rows, 8) * 8 : rows);
    std::vector<std::byte> line(ceil_divide((is_downwards ? rows : columns) * bits_in(t), 8 * unit) * unit);
    for (std::int64_t i = 0; i < (is_downwards ? columns : rows); ++i) {
      for (std::int64_t r = 0; is_downwards && r < rows; ++r)
        gathered[recipe_.is_interleaved ? r / 8 * 8 + r % 8 / 2 + r % 2 * 4 : r] = codes[r * columns + i];
      pack_bits(is_downwards ? std::span(std::as_const(gathered)) : std::span(codes).subspan(i * columns, columns),
                bits_in(t), line);
      for (std::int64_t u = 0; u * unit < std::ssize(line); ++u)
        std::copy_n(&line[u * unit], unit, packed_[t].data + i * between + u * along);
    }
  }

  void put_zeros(std::size_t t) const {
    if (has_words(t) || !recipe_.arithmetic.is_symmetric) return put_codes(t, zeros_, across_, true);
    std::ranges::fill(packed_[t].bytes(), std::byte{});
  }

  void put_scales(std::size_t t, const std::vector<float>& scales, std::int64_t columns) const {
    const Array& out = packed_[t];
    const std::int64_t down = stride(t, row_dim_);
    const std::int64_t across = stride(t, column_dim_);
    std::vector<float> placed(count(out.shape), scales.front());
    for (std::int64_t r = 0; r * columns < std::ssize(scales); ++r) {
      for (std::int64_t c = 0; c < columns; ++c) placed[r * down + c * across] = scales[r * columns + c];
    }
    if (is_convertible(out.dtype)) {
      convert(DType::f32, std::as_bytes(std::span(placed)), out.dtype, out.bytes());
      return;
    }
    std::ranges::transform(placed, out.data, [&](float scale) {
      return static_cast<std::byte>(out.dtype == DType::f8_e4m3 ? code_of({e4m3_grid}, scale)
                                                                : std::bit_cast<std::uint32_t>(scale) >> 23U);
    });
  }

  void put_integers(std::size_t t, const Shape& numbers) const {
    const std::int64_t unit = bytes_of(packed_[t].dtype, 1);
    for (std::int64_t i = 0; i < std::min(std::ssize(numbers), count(packed_[t].shape)); ++i)
      std::memcpy(packed_[t].data + i * unit, &numbers[i], unit);
  }

  void put_groups(std::size_t t) const {
    Shape groups = weight_.indices(column_dim_);
    for (std::int64_t& input : groups) input /= width_;
    put_integers(t, groups);
  }

  const Recipe& recipe_;
  const Packing& packing_;
  const Array& weight_;
  const std::vector<Array>& packed_;
  Coding coding_;
  std::size_t row_dim_;
  std::size_t column_dim_;
  const std::byte* values_;
  std::vector<std::byte> turned_;
  std::int64_t rows_ = 0;
  std::int64_t columns_ = 0;
  /// Of a group.
  std::int64_t height_ = 0;
  std::int64_t width_ = 0;
  /// Groups in a row.
  std::int64_t across_ = 0;
  bool is_one_group_ = false;
  std::vector<float> scales_;
  Codes zeros_;
};

}  // namespace

Rounding rounding_of(const Recipe& recipe, const Packing& packing, std::size_t rank) {
  Rounding rounding = rounding_of(recipe.arithmetic);
  rounding.group = group_of(recipe, packing, rank);
  return rounding;
}

Packer packer_for(const Recipe& recipe, const Packing& packing, std::size_t rank) {
  const Shape group = group_of(recipe, packing, rank);
  Packer packer{.box = {group[rank - 2], group[rank - 1]}};
  if (recipe.group_size > 0) packer.box.back() = 0;
  const bool is_one_group = group[rank - 2] == 0 && group[rank - 1] == 0;
  if (is_one_group) packer.box = {1, 0};
  if (is_one_group || recipe.global_scale) {
    const Packing::Tensor& common = packing.tensors[recipe.global_scale.value_or(recipe.scales)];
    packer.common = {.leading_dims = 0, .is_shared = recipe.global_scale.has_value()};
    while (packer.common->leading_dims + 2 < rank && runs_along(common, packer.common->leading_dims))
      ++packer.common->leading_dims;
  }
  packer.pack = [recipe, &packing](const Array& box, float largest, const std::vector<Array>& packed) {
    Box(recipe, packing, box, packed).pack(largest);
  };
  return packer;
}

}  // namespace shardwright::encodings
