#include "words.hpp"

#include <cstring>
#include <numeric>

#include "packed.hpp"

namespace shardwright::encodings {
namespace {

constexpr int out_dim = 0;
constexpr int in_dim = 1;
constexpr std::int64_t word_bits = 32;

std::uint32_t mask_of(std::int64_t bits) { return (1U << bits) - 1; }

/// Field number `field` in the words `first`, `first + step` and so on. With 3 bits, a field may span two words.
std::uint32_t field_of(const Array& words, std::int64_t first, std::int64_t step, std::int64_t field,
                       std::int64_t bits) {
  const std::int64_t at = first + field * bits / word_bits * step;
  const std::int64_t shift = field * bits % word_bits;
  std::uint64_t pair = word_at(words, at);
  if (shift + bits > word_bits) pair |= std::uint64_t{word_at(words, at + step)} << word_bits;
  return static_cast<std::uint32_t>(pair >> shift) & mask_of(bits);
}

/// GPTQ's format 1 stores each zero less one. GPTQModel subtracts those ones from a whole word, so a zero of 0 borrows
/// from the next field, and only adding to the whole word gives that back. It takes 3-bit fields one by one.
std::uint32_t zero_plus_one(const Array& words, std::int64_t first, std::int64_t field, std::int64_t bits) {
  if (word_bits % bits != 0) return (field_of(words, first, 1, field, bits) + 1) & mask_of(bits);
  const std::uint32_t ones = UINT32_MAX / mask_of(bits);
  return (word_at(words, first + field * bits / word_bits) + ones) >> (field * bits % word_bits) & mask_of(bits);
}

/// For each input, the local row of its group's scales. A cut `g_idx` keeps its global numbers.
Shape groups_held(const Packing& packing, const std::vector<Array>& packed, const Array& weight) {
  if (packed.size() == 3 || packed[3].dtype != DType::i32) {
    const PackedDim by_group = packing.tensors[2].dims[0];
    return by_group.dim == PackedDim::nothing ? Shape(weight.shape[in_dim])
                                              : places(weight, in_dim, packed[2], 0, by_group.elements);
  }
  Shape rows;
  for (std::int64_t i = 0; i < weight.shape[in_dim]; ++i) {
    const std::int64_t group = word_at(packed[3], i);
    rows.push_back(local_index(packed[2].region[0], group));
    if (local_index(packed[2].region[0], group + 1) == rows.back()) {
      throw Error("its g_idx names the group " + std::to_string(group) + ", which does not lie with that input",
                  {.works = "`desc_act` true in the quantization_config, if the inputs were reordered"});
    }
  }
  return rows;
}

/// An AWQ word holds outputs 0, 2, 4, 6, 1, 3, 5, 7.
std::int64_t awq_field(std::int64_t output) { return output / 8 * 8 + output % 8 / 2 + output % 2 * 4; }

}  // namespace

Words overridden(Words words, const Data& settings) {
  const Data& size = settings[settings.has("group_size") ? "group_size" : "q_group_size"];
  words.bits = settings.integer("bits", words.bits);
  if (!size.is_null()) words.group = size == Data(Words::all_inputs) ? Words::all_inputs : size.as_count();
  words.is_reordered = settings.flag("desc_act", words.is_reordered);
  return words;
}

std::optional<TensorHeader> weight_in_words(const TensorHeader& stored) {
  const auto name = renamed(stored.name, "qweight", "weight");
  if (!name) return std::nullopt;
  if (stored.shape.size() != 2) throw Error("it is no matrix");
  return TensorHeader{*name, DType::f32, stored.shape};
}

Packing packed_as(const Words& words, const TensorHeader& weight, const Encoding::Find& stored) {
  const std::string stem = renamed(weight.name, "weight", "").value_or(weight.name);
  const std::int64_t bits = words.bits;
  const int packed_dim = words.is_awq ? out_dim : in_dim;
  Shape shape = weight.shape;
  if (const auto found = stored ? stored(stem + "qweight") : std::nullopt; found && found->shape.size() == 2) {
    shape = {found->shape[1], found->shape[0]};
    shape[packed_dim] = checked_multiply(shape[packed_dim], word_bits) / bits;
  }
  const bool has_index = stored ? stored(stem + "g_idx").has_value() : words.has_index;
  const bool is_reordered = words.is_reordered && (has_index || !words.is_awq);

  const auto in_words = [&](int dim) {
    return PackedDim{dim, word_bits / std::gcd(bits, word_bits), bits / std::gcd(bits, word_bits)};
  };
  const auto words_along = [&](int dim) { return ceil_divide(checked_multiply(shape[dim], bits), word_bits); };
  const bool is_one_group = words.group == Words::all_inputs;
  const std::int64_t group = is_one_group ? std::max<std::int64_t>(1, shape[in_dim]) : words.group;
  const std::int64_t groups = ceil_divide(shape[in_dim], group);
  // In activation order any input may be in any group, so every shard needs them all. Kernels still want
  // as many inputs as make whole groups, which is why `g_idx` goes by groups.
  const PackedDim by_group = is_one_group || is_reordered ? PackedDim{} : PackedDim{in_dim, group};

  Packing::Tensor values{{stem + "qweight", DType::i32, {shape[in_dim], shape[out_dim]}}, {{in_dim}, {out_dim}}};
  values.header.shape[1 - packed_dim] = words_along(packed_dim);
  values.dims[1 - packed_dim] = in_words(packed_dim);
  Packing packing{
      .tensors = {values,
                  {{stem + "qzeros", DType::i32, {groups, words_along(out_dim)}}, {by_group, in_words(out_dim)}},
                  {{stem + "scales", DType::f16, {groups, shape[out_dim]}}, {by_group, {out_dim}}}},
      .dims = {"out", "in"},
      .shape = shape,
      .attributes = {{"bits", bits}, {"is_awq", words.is_awq}, {"stores_zeros_less_one", words.stores_zeros_less_one}}};
  if (has_index || is_reordered) {
    packing.tensors.push_back({{stem + "g_idx", DType::i32, {shape[in_dim]}},
                               {is_one_group ? PackedDim{in_dim} : PackedDim{in_dim, group, group}}});
  }
  return packing;
}

void decode_words(const Packing& packing, const std::vector<Array>& packed, const Array& weight) {
  const Array& values = packed[0];
  const Array& zeros = packed[1];
  const std::span<float> scales = packed[2].floats();
  const std::int64_t bits = packing.attributes.at("bits").as_int();
  const bool is_awq = packing.attributes.flag("is_awq");
  const bool is_less_one = packing.attributes.flag("stores_zeros_less_one");
  const Shape groups = groups_held(packing, packed, weight);
  float* out = weight.floats().data();
  for (std::int64_t o = 0; o < weight.shape[out_dim]; ++o) {
    const std::int64_t field = is_awq ? awq_field(o) : o;
    float zero = 0;
    for (std::int64_t i = 0; i < weight.shape[in_dim]; ++i) {
      const std::uint32_t value = is_awq ? field_of(values, i * values.shape[1], 1, field, bits)
                                         : field_of(values, o, values.shape[1], i, bits);
      if (i == 0 || groups[i] != groups[i - 1]) {
        const std::int64_t row = groups[i] * zeros.shape[1];
        zero = static_cast<float>(is_less_one ? zero_plus_one(zeros, row, field, bits)
                                              : field_of(zeros, row, 1, field, bits));
      }
      *out++ = (static_cast<float>(value) - zero) * scales[groups[i] * weight.shape[out_dim] + o];
    }
  }
}

}  // namespace shardwright::encodings
