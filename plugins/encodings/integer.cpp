// GPTQ and AWQ: small integers packed into 32-bit words, with a scale and a zero for each group of inputs.
#include <cstring>
#include <numeric>

#include "packed.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::encodings;

constexpr int out_dim = 0;
constexpr int in_dim = 1;
constexpr std::int64_t word_bits = 32;

std::uint32_t word_at(const Array& words, std::int64_t index) {
  std::uint32_t word = 0;
  std::memcpy(&word, words.data + index * std::int64_t{sizeof word}, sizeof word);
  return word;
}

/// Field number `field` in the words `first`, `first + step` and so on. With 3 bits, a field may span two words.
float field_of(const Array& words, std::int64_t first, std::int64_t step, std::int64_t field, std::int64_t bits) {
  const std::int64_t at = first + field * bits / word_bits * step;
  const std::int64_t shift = field * bits % word_bits;
  std::uint64_t pair = word_at(words, at);
  if (shift + bits > word_bits) pair |= std::uint64_t{word_at(words, at + step)} << word_bits;
  return static_cast<float>(pair >> shift & ((1U << bits) - 1));
}

/// The two differ in which dim the words of `qweight` run along, and in the order within a word.
class Grouped : public Encoding {
 public:
  std::optional<TensorHeader> weight_in(const TensorHeader& stored, const Data& config) const override {
    const auto name = renamed(stored.name, "qweight", "weight");
    if (!name) return std::nullopt;
    if (stored.shape.size() != 2) throw Error("it is no matrix");
    Shape shape{stored.shape[1], stored.shape[0]};
    shape[packed_dim_] = count(Shape{shape[packed_dim_], word_bits}) / bits_in(config);
    return TensorHeader{*name, DType::f32, shape};
  }

  std::optional<Packing> packing(const TensorHeader& weight, const Data& config, const Find& stored) const override {
    const auto stem = renamed(weight.name, "weight", "");
    if (!stem || weight.shape.size() != 2 || (!stored && is_exempt(weight.name, config))) return std::nullopt;
    const std::int64_t bits = bits_in(config);
    const auto in_words = [&](int dim) {
      return Along{dim, word_bits / std::gcd(bits, word_bits), bits / std::gcd(bits, word_bits)};
    };
    const auto words = [&](int dim) { return groups_of(weight.shape[dim] * bits, word_bits); };
    const bool is_one_group = config.integer("group_size", 128) == -1;
    const std::int64_t group = group_in(config, weight.shape);
    const std::int64_t groups = groups_of(weight.shape[in_dim], group);
    // In activation order any input may be in any group, so every shard needs them all. Kernels still want
    // as many inputs as make whole groups, which is why `g_idx` goes by groups.
    const Along by_group = is_one_group || config.flag("desc_act") ? Along{} : Along{in_dim, group};

    Packing::Tensor values{{*stem + "qweight", DType::i32, {weight.shape[in_dim], weight.shape[out_dim]}},
                           {{in_dim}, {out_dim}}};
    values.header.shape[1 - packed_dim_] = words(packed_dim_);
    values.dims[1 - packed_dim_] = in_words(packed_dim_);
    Packing packing{{values,
                     {{*stem + "qzeros", DType::i32, {groups, words(out_dim)}}, {by_group, in_words(out_dim)}},
                     {{*stem + "scales", DType::f16, {groups, weight.shape[out_dim]}}, {by_group, {out_dim}}}},
                    {"out", "in"}};
    if (config.flag("desc_act") || (stored ? stored(*stem + "g_idx").has_value() : packed_dim_ == in_dim))
      packing.tensors.push_back({{*stem + "g_idx", DType::i32, {weight.shape[in_dim]}},
                                 {is_one_group ? Along{in_dim} : Along{in_dim, group, group}}});
    return packing;
  }

  void decode(const Packing& /*packing*/, const Data& config, const std::vector<Array>& packed,
              const Array& weight) const override {
    const Array& values = packed[0];
    const Array& zeros = packed[1];
    const std::span<float> scales = packed[2].floats();
    const std::int64_t bits = bits_in(config);
    const float zero_offset = stores_zeros_less_one(config) ? 1 : 0;
    const Shape groups = groups_held(config, packed, weight);
    float* out = weight.floats().data();
    for (std::int64_t o = 0; o < weight.shape[out_dim]; ++o) {
      const std::int64_t field = field_for(o);
      for (std::int64_t i = 0; i < weight.shape[in_dim]; ++i) {
        const float value = packed_dim_ == in_dim ? field_of(values, o, values.shape[1], i, bits)
                                                  : field_of(values, i * values.shape[1], 1, field, bits);
        const float zero = field_of(zeros, groups[i] * zeros.shape[1], 1, field, bits) + zero_offset;
        *out++ = (value - zero) * scales[groups[i] * weight.shape[out_dim] + o];
      }
    }
  }

 protected:
  explicit Grouped(int packed_dim) : packed_dim_(packed_dim) {}

  /// Also refuses the variants that are laid out in other ways.
  virtual std::int64_t bits_in(const Data& config) const = 0;
  virtual bool stores_zeros_less_one(const Data& config) const = 0;
  /// Where an output lies among the fields of a row of words.
  virtual std::int64_t field_for(std::int64_t output) const = 0;

 private:
  static std::int64_t group_in(const Data& config, const Shape& weight) {
    if (!config.has("group_size")) return 128;
    return config["group_size"] == Data(-1) ? std::max<std::int64_t>(1, weight[in_dim])
                                            : config["group_size"].as_count();
  }

  /// For each input, the local row of its group's scales. A cut `g_idx` keeps its global numbers.
  static Shape groups_held(const Data& config, const std::vector<Array>& packed, const Array& weight) {
    if (packed.size() == 3) return places(weight, in_dim, packed[2], 0, group_in(config, weight.global_shape));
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

  int packed_dim_;
};

class Gptq final : public Grouped {
 public:
  Gptq() : Grouped(in_dim) {}

 private:
  std::int64_t bits_in(const Data& config) const override {
    const std::string format = config.text("checkpoint_format", "gptq");
    if (format != "gptq" && format != "gptq_v2") refuse(config, "checkpoint_format", "gptq or gptq_v2");
    if (config.flag("is_marlin_format"))
      refuse(config, "is_marlin_format", "weights that are not repacked for a kernel");
    const std::int64_t bits = config.at("bits").as_int();
    if (bits != 2 && bits != 3 && bits != 4 && bits != 8) refuse(config, "bits", "2, 3, 4 or 8");
    return bits;
  }
  bool stores_zeros_less_one(const Data& config) const override {
    return config.text("checkpoint_format") != "gptq_v2";
  }
  std::int64_t field_for(std::int64_t output) const override { return output; }
};

class Awq final : public Grouped {
 public:
  Awq() : Grouped(out_dim) {}

 private:
  std::int64_t bits_in(const Data& config) const override {
    for (const char* key : {"version", "format"}) {
      if (const std::string layout = config.text(key, "gemm"); layout != "gemm" && layout != "GEMM")
        refuse(config, key, "gemm");
    }
    if (!config.flag("zero_point", true)) refuse(config, "zero_point", "true");
    if (config.integer("bits", 4) != 4) refuse(config, "bits", "4");
    return 4;
  }
  bool stores_zeros_less_one(const Data& /*config*/) const override { return false; }
  /// A word holds outputs 0, 2, 4, 6, 1, 3, 5, 7.
  std::int64_t field_for(std::int64_t output) const override {
    return output / 8 * 8 + output % 8 / 2 + output % 2 * 4;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("integer", registry) {
  registry.add<Gptq>("gptq");
  registry.add<Awq>("awq");
}
