// GPTQ and AWQ: small integers packed into 32-bit words, with a scale and a zero for each group of inputs.
#include <cstring>
#include <numeric>

#include "integer_keys.hpp"
#include "packed.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::encodings;

constexpr int out_dim = 0;
constexpr int in_dim = 1;
constexpr std::int64_t word_bits = 32;
constexpr std::int64_t all_inputs = -1;

std::uint32_t word_at(const Array& words, std::int64_t index) {
  std::uint32_t word = 0;
  std::memcpy(&word, words.data + index * std::int64_t{sizeof word}, sizeof word);
  return word;
}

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

struct Grouping {
  std::int64_t bits;
  /// Inputs in a group, or `all_inputs`.
  std::int64_t size;

  bool operator==(const Grouping&) const = default;
};

Grouping grouping_in(const Data& settings, const Grouping& usual) {
  const Data& size = settings[settings.has("group_size") ? "group_size" : "q_group_size"];
  const std::int64_t bits = settings.integer("bits", usual.bits);
  return {bits, size.is_null() ? usual.size : size == Data(all_inputs) ? all_inputs : size.as_count()};
}

bool has_activation_order(const Data& config) {
  return config.flag("desc_act") || std::ranges::any_of(config["dynamic"].as_table(), [](const Data::Entry& modules) {
           return modules.second.flag("desc_act");
         });
}

/// The two differ in which dim the words of `qweight` run along, and in the order within a word. The tensors of a
/// packing are the values, the zeros and the scales, then `g_idx` and the input's scales if there are any.
class Grouped : public Encoding {
 public:
  std::optional<TensorHeader> weight_in(const TensorHeader& stored, const Data& config) const override {
    const auto name = renamed(stored.name, "qweight", "weight");
    if (!name) return std::nullopt;
    if (stored.shape.size() != 2) throw Error("it is no matrix");
    return TensorHeader{*name, DType::f32, unpacked(stored.shape, bits_in(config))};
  }

  std::optional<Packing> packing(const TensorHeader& weight, const Data& config, const Find& stored) const override {
    const auto stem = renamed(weight.name, "weight", "");
    if (!stem || weight.shape.size() != 2 || (!stored && is_exempt(weight.name, config))) return std::nullopt;
    const auto values = stored ? stored(*stem + "qweight") : std::nullopt;
    const bool is_gptq = packed_dim_ == in_dim;
    const bool has_index = stored ? stored(*stem + "g_idx").has_value() : is_gptq;
    const bool is_reordered = (has_index || is_gptq) && has_activation_order(config);
    std::vector<Packing> offered;
    for (const Grouping& grouping : groupings_in(config)) {
      const Shape shape = values ? unpacked(values->shape, grouping.bits) : weight.shape;
      offered.push_back(packed_as(*stem, shape, grouping, is_reordered));
      if (!has_index && !is_reordered) offered.back().tensors.pop_back();
    }
    return fitting(offered, stored);
  }

  void decode(const Packing& packing, const Data& config, const std::vector<Array>& packed,
              const Array& weight) const override {
    const Array& values = packed[0];
    const Array& zeros = packed[1];
    const std::span<float> scales = packed[2].floats();
    const PackedDim in_words = packing.tensors[1].dims[1];
    const std::int64_t bits = word_bits * in_words.stored / in_words.elements;
    const bool is_less_one = stores_zeros_less_one(config);
    const Shape groups = groups_held(packing, packed, weight);
    float* out = weight.floats().data();
    for (std::int64_t o = 0; o < weight.shape[out_dim]; ++o) {
      const std::int64_t field = field_for(o);
      float zero = 0;
      for (std::int64_t i = 0; i < weight.shape[in_dim]; ++i) {
        const std::uint32_t value = packed_dim_ == in_dim ? field_of(values, o, values.shape[1], i, bits)
                                                          : field_of(values, i * values.shape[1], 1, field, bits);
        if (i == 0 || groups[i] != groups[i - 1]) {
          const std::int64_t row = groups[i] * zeros.shape[1];
          zero = static_cast<float>(is_less_one ? zero_plus_one(zeros, row, field, bits)
                                                : field_of(zeros, row, 1, field, bits));
        }
        *out++ = (static_cast<float>(value) - zero) * scales[groups[i] * weight.shape[out_dim] + o];
      }
    }
  }

  Holds holds(const TensorHeader& stored) const override { return held_by(stored); }

 protected:
  explicit Grouped(int packed_dim) : packed_dim_(packed_dim) {}

  virtual std::int64_t bits_in(const Data& config) const = 0;
  virtual bool stores_zeros_less_one(const Data& config) const = 0;
  /// Where an output lies among the fields of a row of words.
  virtual std::int64_t field_for(std::int64_t output) const = 0;

 private:
  Shape unpacked(const Shape& words, std::int64_t bits) const {
    Shape shape{words[1], words[0]};
    shape[packed_dim_] = count(Shape{shape[packed_dim_], word_bits}) / bits;
    return shape;
  }

  /// The model's own, then those that `dynamic` gives some of its modules.
  std::vector<Grouping> groupings_in(const Data& config) const {
    std::vector<Grouping> all{grouping_in(config, {bits_in(config), 128})};
    for (const auto& modules : config["dynamic"].as_table()) {
      const Grouping other = grouping_in(modules.second, all.front());
      if (std::ranges::find(all, other) == all.end()) all.push_back(other);
    }
    return all;
  }

  Packing packed_as(const std::string& stem, const Shape& shape, const Grouping& grouping, bool is_reordered) const {
    const std::int64_t bits = grouping.bits;
    const auto in_words = [&](int dim) {
      return PackedDim{dim, word_bits / std::gcd(bits, word_bits), bits / std::gcd(bits, word_bits)};
    };
    const auto words = [&](int dim) { return ceil_divide(shape[dim] * bits, word_bits); };
    const bool is_one_group = grouping.size == all_inputs;
    const std::int64_t group = is_one_group ? std::max<std::int64_t>(1, shape[in_dim]) : grouping.size;
    const std::int64_t groups = ceil_divide(shape[in_dim], group);
    // In activation order any input may be in any group, so every shard needs them all. Kernels still want
    // as many inputs as make whole groups, which is why `g_idx` goes by groups.
    const PackedDim by_group = is_one_group || is_reordered ? PackedDim{} : PackedDim{in_dim, group};

    Packing::Tensor values{{stem + "qweight", DType::i32, {shape[in_dim], shape[out_dim]}}, {{in_dim}, {out_dim}}};
    values.header.shape[1 - packed_dim_] = words(packed_dim_);
    values.dims[1 - packed_dim_] = in_words(packed_dim_);
    return {{values,
             {{stem + "qzeros", DType::i32, {groups, words(out_dim)}}, {by_group, in_words(out_dim)}},
             {{stem + "scales", DType::f16, {groups, shape[out_dim]}}, {by_group, {out_dim}}},
             {{stem + "g_idx", DType::i32, {shape[in_dim]}},
              {is_one_group ? PackedDim{in_dim} : PackedDim{in_dim, group, group}}}},
            {"out", "in"},
            shape};
  }

  /// For each input, the local row of its group's scales. A cut `g_idx` keeps its global numbers.
  static Shape groups_held(const Packing& packing, const std::vector<Array>& packed, const Array& weight) {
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

  int packed_dim_;
};

class Gptq final : public Grouped {
 public:
  Gptq() : Grouped(in_dim) {}

  std::optional<KnownKeys> known_keys() const override { return gptq_keys(); }
  std::vector<std::string> files() const override { return {"quantize_config.json", "quantization_config.json"}; }

 private:
  std::int64_t bits_in(const Data& config) const override {
    stores_zeros_less_one(config);  // Throws before anything is cut or written.
    return config.at("bits").as_int();
  }

  /// Either of two keys may give the format. Where they differ, transformers goes by one and GPTQModel by the other.
  bool stores_zeros_less_one(const Data& config) const override {
    const auto is_second = [&](const char* key) { return config.text(key).ends_with('2'); };
    if (config.has("format") && config.has("checkpoint_format") &&
        is_second("format") != is_second("checkpoint_format")) {
      throw Error("`format` and `checkpoint_format` disagree",
                  {.where = config["format"].origin(), .works = "in both, the format that the weights were saved in"});
    }
    return !is_second("format") && !is_second("checkpoint_format");
  }

  std::int64_t field_for(std::int64_t output) const override { return output; }
};

class Awq final : public Grouped {
 public:
  Awq() : Grouped(out_dim) {}

  /// In an MLP with no gate, AWQ divides the activation by scales of its own. Dividing the columns of the next weight
  /// instead gives a plain model, and cuts those scales with them.
  std::optional<Packing> packing(const TensorHeader& weight, const Data& config, const Find& stored) const override {
    std::optional<Packing> packing = Grouped::packing(weight, config, stored);
    const std::string module = renamed(weight.name, ".weight", "").value_or("");
    if (!packing || !stored || !is_one_of(last_name(module), {"dense_4h_to_h", "down_proj", "fc_out", "c_proj"}))
      return packing;
    for (const char* ending : {"act.scales", "gelu_impl.scales"}) {
      const std::string name = *renamed(module, last_name(module), ending);
      if (!stored(name) || packing->includes_input_scale) continue;
      packing->tensors.push_back({{name, DType::f16, {packing->shape[in_dim]}}, {{in_dim}}});
      packing->includes_input_scale = true;
    }
    return packing;
  }

  void decode(const Packing& packing, const Data& config, const std::vector<Array>& packed,
              const Array& weight) const override {
    Grouped::decode(packing, config, packed, weight);
    if (!packing.includes_input_scale) return;
    const std::span<float> scales = packed.back().floats();
    const std::span<float> values = weight.floats();
    for (std::size_t i = 0; i < values.size(); ++i) values[i] /= scales[i % scales.size()];
  }

  std::optional<KnownKeys> known_keys() const override { return awq_keys(); }
  std::vector<std::string> files() const override { return {"quant_config.json"}; }

 private:
  std::int64_t bits_in(const Data& /*config*/) const override { return 4; }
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
