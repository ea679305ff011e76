// Each row is unpacked to f32 and then scaled, while it is still in the first cache.
#include "rows.hpp"

#include <cmath>
#include <cstring>

#include "packed.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardwright::encodings {
namespace {

/// The number that each code stands for.
using Numbers = std::array<float, 256>;

Numbers numbers_in(DType dtype) {
  Numbers numbers{};
  for (std::size_t code = 0; code < numbers.size(); ++code) {
    const auto byte = static_cast<std::byte>(code);
    numbers.at(code) = static_cast<float>(number_at(dtype, &byte, 0).value_or(0));
  }
  return numbers;
}

const Numbers& numbers_of(DType byte_type) {
  static const std::array<Numbers, 5> all{numbers_in(DType::f8_e4m3), numbers_in(DType::f8_e5m2),
                                          numbers_in(DType::f8_e4m3fnuz), numbers_in(DType::i8),
                                          numbers_in(DType::f8_e8m0)};
  constexpr std::array types{DType::f8_e4m3, DType::f8_e5m2, DType::f8_e4m3fnuz, DType::i8};
  return all.at(static_cast<std::size_t>(std::ranges::find(types, byte_type) - types.begin()));
}

Numbers packed_numbers(const Form& form) {
  Numbers numbers{};
  const int half = 1 << (form.bits - 1);
  // Both E2M1 and E2M3 have two bits of exponent, with a bias of 1.
  const int steps = std::max(1, half / 4);
  for (int code = 0; code < 2 * half; ++code) {
    const int exponent = code % half / steps;
    const float fraction = static_cast<float>(code % steps) / static_cast<float>(steps);
    const int integer = form.is_offset ? code - half : (code ^ half) - half;
    numbers.at(static_cast<std::size_t>(code)) =
        !form.is_float
            ? static_cast<float>(integer)
            : (code < half ? 1.0F : -1.0F) * (exponent == 0 ? fraction : std::ldexp(1 + fraction, exponent - 1));
  }
  return numbers;
}

std::vector<float> floats_of(const Array& array) {
  std::vector<float> floats(static_cast<std::size_t>(count(array.shape)));
  if (is_convertible(array.dtype)) {
    convert(array.dtype, array.bytes(), DType::f32, std::as_writable_bytes(std::span(floats)));
  } else {
    const Numbers& numbers = numbers_of(array.dtype);
    for (std::size_t i = 0; i < floats.size(); ++i) floats[i] = numbers[std::to_integer<std::size_t>(array.data[i])];
  }
  return floats;
}

std::size_t field_at(const std::byte* stream, std::int64_t field, std::int64_t bits) {
  const std::byte* at = stream + field * bits / 8;
  const std::int64_t shift = field * bits % 8;
  auto both = std::to_integer<std::size_t>(at[0]);
  if (shift + bits > 8) both |= std::to_integer<std::size_t>(at[1]) << 8U;
  return both >> shift & ((std::size_t{1} << bits) - 1);
}

/// Neighbouring columns that share a scale, and where that lies among the row's.
struct Stretch {
  std::int64_t size;
  std::int64_t place;
};

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2,f16c")))

// Each of these does as many elements as fill its vectors, and returns that number.

/// Shifted into an f16, an E4M3 is 256 times too small, if it is subnormal too.
AVX2 std::int64_t unpack_e4m3(const std::byte* in, std::int64_t size, float* out) {
  const __m256 factor = _mm256_set1_ps(256);
  const __m256i nan = _mm256_set1_epi16(0x3F80);
  std::int64_t i = 0;
  for (; i + 16 <= size; i += 16) {
    const __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(in + i)));
    const __m256i moved = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_slli_epi16(wide, 7));
    const __m256i is_nan = _mm256_cmpeq_epi16(_mm256_and_si256(moved, nan), nan);
    const __m256i halves = _mm256_blendv_epi8(moved, _mm256_set1_epi16(0x7E00), is_nan);
    _mm256_storeu_ps(out + i, _mm256_mul_ps(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), factor));
    _mm256_storeu_ps(out + i + 8, _mm256_mul_ps(_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)), factor));
  }
  return i;
}

/// `flip` is 0x80 for bytes that are offset, and otherwise 0.
AVX2 std::int64_t unpack_bytes(const std::byte* in, std::int64_t size, char flip, float* out) {
  std::int64_t i = 0;
  for (; i + 8 <= size; i += 8) {
    const __m128i bytes = _mm_xor_si128(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(in + i)), _mm_set1_epi8(flip));
    _mm256_storeu_ps(out + i, _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes)));
  }
  return i;
}

AVX2 std::int64_t unpack_nibbles(const std::byte* in, std::int64_t size, const Numbers& numbers, float* out) {
  const __m256 low = _mm256_loadu_ps(numbers.data());
  const __m256 high = _mm256_loadu_ps(numbers.data() + 8);
  const __m256i shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
  std::int64_t i = 0;
  for (; i + 8 <= size; i += 8) {
    std::int32_t word = 0;
    std::memcpy(&word, in + i / 2, sizeof word);
    const __m256i codes = _mm256_srlv_epi32(_mm256_set1_epi32(word), shifts);
    const __m256 is_high = _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28));
    _mm256_storeu_ps(out + i, _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, codes),
                                               _mm256_permutevar8x32_ps(high, codes), is_high));
  }
  return i;
}

AVX2 void scale_vectors(const std::vector<Stretch>& stretches, const float* zeros, const float* scales, float* row) {
  for (const auto& [size, place] : stretches) {
    const __m256 zero = _mm256_set1_ps(zeros[place]);
    const __m256 scale = _mm256_set1_ps(scales[place]);
    std::int64_t i = 0;
    for (; i + 8 <= size; i += 8)
      _mm256_storeu_ps(row + i, _mm256_mul_ps(_mm256_sub_ps(_mm256_loadu_ps(row + i), zero), scale));
    for (; i < size; ++i) row[i] = (row[i] - zeros[place]) * scales[place];
    row += size;
  }
}
#endif

/// Where a packed tensor keeps what belongs to each row of the weight's region.
class RowPlaces {
 public:
  RowPlaces(const Packing::Tensor& tensor, const Array& array, const Array& weight)
      : offsets_(static_cast<std::size_t>(count(weight.shape) / weight.shape.back())) {
    std::int64_t stride = 1;
    for (std::size_t d = array.shape.size(); d-- > 0; stride *= array.shape[d]) {
      const PackedDim along = tensor.dims[d];
      if (along.dim == PackedDim::nothing || along.dim + 1 == std::ssize(weight.shape)) continue;
      const Shape indices = weight.indices(along.dim);
      const std::int64_t repeats = count(Shape(weight.shape.begin() + along.dim + 1, weight.shape.end() - 1));
      for (std::int64_t row = 0; row < std::ssize(offsets_); ++row) {
        const std::int64_t index = indices[row / repeats % std::ssize(indices)];
        offsets_[row] += stride * local_index(array.region[d], index / along.elements * along.stored);
      }
    }
  }

  /// In elements of the tensor.
  std::int64_t operator[](std::int64_t row) const { return offsets_[row]; }

 private:
  Shape offsets_;
};

class RowDecoder {
 public:
  RowDecoder(const Packing& packing, const std::vector<Array>& packed, const Array& weight)
      : packing_(packing),
        packed_(packed),
        weight_(weight),
        form_(form_of(packing)),
        values_(packed[Form::values]),
        last_(weight.shape.size() - 1),
        rows_(weight.indices(last_ - 1)),
        numbers_(form_.is_packed ? packed_numbers(form_) : numbers_of(values_.dtype)),
        scales_(floats_of(packed[Form::scales])) {
    find_stretches();
    zeros_.resize(static_cast<std::size_t>(groups_));
    if (form_.zeros && packed[*form_.zeros].dtype != DType::i32) plain_zeros_ = floats_of(packed[*form_.zeros]);
    if (form_.global) apply_global();
    if (form_.input_factors) factors_ = floats_of(packed[*form_.input_factors]);
  }

  void run() {
    const RowPlaces values = places_in(Form::values);
    const RowPlaces scales = places_in(Form::scales);
    const RowPlaces zeros = form_.zeros ? places_in(*form_.zeros) : scales;
    const std::int64_t columns = weight_.shape.back();
    float* out = weight_.floats().data();
    for (std::int64_t row = 0, rows = count(weight_.shape) / columns; row < rows; ++row, out += columns) {
      const std::int64_t index = rows_[row % std::ssize(rows_)];
      unpack_row(values_.data + values[row] * bits_of(values_.dtype) / 8, index, out);
      scale_row(zeros_at(zeros[row], index), scales_.data() + scales[row], out);
      for (std::size_t i = 0; i < factors_.size(); ++i) out[i] *= factors_[i];
    }
  }

 private:
  RowPlaces places_in(std::size_t t) const { return {packing_.tensors[t], packed_[t], weight_}; }

  /// A cut order keeps its global numbers. -1 stands for the usual order.
  void follow_order() {
    groups_ = ceil_divide(weight_.global_shape.back(), form_.group[1]);
    const Array& order = packed_[*form_.order];
    for (const std::int64_t column : weight_.indices(last_)) {
      const auto named = static_cast<std::int32_t>(word_at(order, local_index(order.region[0], column)));
      const std::int64_t group = named == -1 ? column / form_.group[1] : named;
      if (group < 0 || group >= groups_)
        throw Error("its g_idx names the group " + std::to_string(group) + ", which it does not have");
      stretches_.push_back({1, group});
    }
  }

  void find_stretches() {
    if (form_.order) return follow_order();
    const std::vector<PackedDim>& dims = packing_.tensors[Form::scales].dims;
    const auto along = std::ranges::find(dims, static_cast<int>(last_), &PackedDim::dim);
    if (along == dims.end()) return stretches_.push_back({weight_.shape.back(), 0});
    const Ranges& held = packed_[Form::scales].region[along - dims.begin()];
    groups_ = count(held);
    for (const Range& range : weight_.region[last_]) {
      std::int64_t place = local_index(held, range.begin / along->elements);
      for (std::int64_t at = range.begin; at < range.end; at += stretches_.back().size)
        stretches_.push_back({std::min(range.end - at, along->elements - at % along->elements), place++});
    }
  }

  /// The writers combine the two scales first, and that rounds.
  void apply_global() {
    const std::vector<float> globals = floats_of(packed_[*form_.global]);
    const std::size_t each = scales_.size() / globals.size();
    for (std::size_t matrix = 0; matrix < globals.size(); ++matrix) {
      for (float& scale : std::span(scales_).subspan(matrix * each, each))
        scale = form_.global_divides ? scale / globals[matrix] : scale * globals[matrix];
    }
  }

  const float* zeros_at(std::int64_t offset, std::int64_t row) {
    if (!plain_zeros_.empty()) return plain_zeros_.data() + offset;
    if (!form_.zeros) return zeros_.data();
    const Array& words = packed_[*form_.zeros];
    const std::int64_t bit = row % packing_.tensors[*form_.zeros].dims[last_ - 1].elements * form_.bits;
    for (std::int64_t group = 0; group < groups_; ++group) {
      const std::int64_t at = offset + bit / 32 * groups_ + group;
      std::uint64_t both = word_at(words, at);
      if (bit % 32 + form_.bits > 32) both |= std::uint64_t{word_at(words, at + groups_)} << 32U;
      zeros_[group] = numbers_[both >> bit % 32 & ((1U << form_.bits) - 1)];
    }
    return zeros_.data();
  }

  void unpack_row(const std::byte* in, std::int64_t row, float* out) const {
    if (form_.packs_columns) {
      for (std::int64_t i = 0; i < weight_.shape.back(); ++i) out[i] = numbers_[field_at(in + i, row % 2, form_.bits)];
      return;
    }
    const PackedDim along = packing_.tensors[Form::values].dims[last_];
    for (const Range& range : weight_.region[last_]) {
      const std::int64_t unit = local_index(values_.region[last_], range.begin / along.elements * along.stored);
      unpack(in + unit * bits_of(values_.dtype) / 8, range.begin % along.elements, range.size(), out);
      out += range.size();
    }
  }

  void unpack(const std::byte* in, std::int64_t first, std::int64_t size, float* out) const {
    const std::int64_t bits = form_.is_packed ? form_.bits : 8;
    std::int64_t i = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && first * bits % 8 == 0) {
      const std::byte* start = in + first * bits / 8;
      if (values_.dtype == DType::f8_e4m3) {
        i = unpack_e4m3(start, size, out);
      } else if (bits == 8 && !form_.is_float) {
        i = unpack_bytes(start, size, form_.is_offset ? '\x80' : '\0', out);
      } else if (bits == 4) {
        i = unpack_nibbles(start, size, numbers_, out);
      }
    }
#endif
    for (; i < size; ++i) out[i] = numbers_[field_at(in, first + i, bits)];
  }

  void scale_row(const float* zeros, const float* scales, float* row) const {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && !form_.scales_divide) return scale_vectors(stretches_, zeros, scales, row);
#endif
    for (const auto& [size, place] : stretches_) {
      for (float& value : std::span(row, static_cast<std::size_t>(size)))
        value = form_.scales_divide ? (value - zeros[place]) / scales[place] : (value - zeros[place]) * scales[place];
      row += size;
    }
  }

  const Packing& packing_;
  const std::vector<Array>& packed_;
  const Array& weight_;
  Form form_;
  const Array& values_;
  std::size_t last_;
  /// The global index of each row of one matrix.
  Shape rows_;
  Numbers numbers_;
  std::vector<float> scales_;
  std::vector<Stretch> stretches_;
  /// How many scales each row has here.
  std::int64_t groups_ = 1;
  /// Of one row, unless they are stored one by one.
  std::vector<float> zeros_;
  std::vector<float> plain_zeros_;
  std::vector<float> factors_;
};

}  // namespace

void decode_rows(const Packing& packing, const std::vector<Array>& packed, const Array& weight) {
  RowDecoder(packing, packed, weight).run();
}

}  // namespace shardwright::encodings
