// GPTQ and AWQ, whose `dynamic` may give some modules bits and groups of their own.
#include <shardwright/text.hpp>

#include "integer_keys.hpp"
#include "packed.hpp"
#include "scaled.hpp"
#include "words.hpp"
#include "writing/recipes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::encodings;

class Grouped : public Encoding {
 public:
  std::optional<TensorHeader> weight_in(const TensorHeader& stored, const Data& /*config*/) const override {
    return weight_in_words(stored);
  }

  std::optional<Packing> packing(const TensorHeader& weight, const Data& config, const Find& stored) const override {
    if (!weight.name.ends_with("weight") || weight.shape.size() != 2) return std::nullopt;
    const Words usual = overridden(words_in(config), config);
    const auto named = [&]() -> std::optional<Packing> {
      const Data* own = overrides_for(weight.name, config);
      return own != nullptr ? std::optional(packed_as(overridden(usual, *own), weight, stored)) : std::nullopt;
    };
    if (!stored) return named();
    // Reading a weight as reordered is right even if it is not, so that choice needs no names.
    const bool is_reordered =
        usual.is_reordered || std::ranges::any_of(config["dynamic"].as_table(), [](const Data::Entry& modules) {
          return modules.second.flag("desc_act");
        });
    std::vector<Words> all{usual};
    for (const auto& modules : config["dynamic"].as_table()) all.push_back(overridden(usual, modules.second));
    std::vector<Words> distinct;
    std::vector<Packing> offered;
    for (Words& words : all) {
      words.is_reordered = is_reordered;
      if (contains(distinct, words)) continue;
      distinct.push_back(words);
      offered.push_back(packed_as(words, weight, stored));
    }
    return writable_words(fitting(offered, stored, named), config);
  }

  void decode(const Packing& packing, const Data& /*config*/, const std::vector<Array>& packed,
              const Array& weight) const override {
    decode_words(packing, packed, weight);
  }

  Holds holds(const TensorHeader& stored) const override { return held_by(stored); }

  Packer packer(const Packing& packing, const Data& config) const override {
    return packer_of(packing, writing_of_words(packing, config));
  }

 private:
  virtual Words words_in(const Data& config) const = 0;

  static bool is_among(const Data& stages, const std::string& module) {
    return std::ranges::any_of(stages.as_list(), [&](const Data& one) {
      return one.is_list() ? is_among(one, module) : module.ends_with(one.as_text());
    });
  }

  /// Null if the weight stays plain. As in GPTQModel, any `-:` says that, and otherwise the first pattern holds.
  const Data* overrides_for(const std::string& weight, const Data& config) const {
    const std::string module = module_of(weight);
    const Data& only = config["modules_in_block_to_quantize"];
    if (names_.is_exempt(weight, config) || (!only.as_list().empty() && !is_among(only, module))) return nullptr;
    const Data* first = nullptr;
    for (const auto& [pattern, overrides] : config["dynamic"].as_table()) {
      const bool excludes = pattern.starts_with("-:");
      if (!names_.matches(pattern.substr(excludes || pattern.starts_with("+:") ? 2 : 0), module)) continue;
      if (excludes) return nullptr;
      if (first == nullptr) first = &overrides;
    }
    return first != nullptr ? first : &config;
  }

  ModuleNames names_;
};

class Gptq final : public Grouped {
 public:
  std::optional<KnownKeys> known_keys() const override { return gptq_keys(); }
  std::vector<std::string> files() const override { return {"quantize_config.json", "quantization_config.json"}; }

  /// vLLM takes the first pattern that fits, so these come first.
  Data exempting(const Data& config, const std::vector<std::string>& weights) const override {
    Data dynamic;
    for (const std::string& weight : weights) dynamic.set("-:" + escaped(module_of(weight)) + "$", Data::Table{});
    for (const auto& [pattern, overrides] : config["dynamic"].as_table()) dynamic.set(pattern, overrides);
    Data result = config;
    if (!weights.empty()) result.set("dynamic", std::move(dynamic));
    return result;
  }

 private:
  /// Either of two keys may give the format. Where they differ, transformers goes by one and GPTQModel by the other.
  Words words_in(const Data& config) const override {
    const auto is_second = [&](const char* key) { return config.text(key).ends_with('2'); };
    if (config.has("format") && config.has("checkpoint_format") &&
        is_second("format") != is_second("checkpoint_format")) {
      throw Error("`format` and `checkpoint_format` disagree",
                  {.where = config["format"].origin(), .works = "in both, the format that the weights were saved in"});
    }
    return {.bits = config.at("bits").as_int(),
            .stores_zeros_less_one = !is_second("format") && !is_second("checkpoint_format"),
            .has_index = true};
  }
};

class Awq final : public Grouped {
 public:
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
      packing->tensors.push_back({{name, DType::f16, {packing->shape[1]}}, {{1}}});
      packing->includes_input_scale = true;
      packing->rounding.reset();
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

  Data exempting(const Data& config, const std::vector<std::string>& weights) const override {
    return with_unconverted(config, weights);
  }

 private:
  Words words_in(const Data& /*config*/) const override { return {.is_awq = true}; }
};

}  // namespace

SHARDWRIGHT_PLUGIN("integer", registry) {
  registry.add<Gptq>("gptq");
  registry.add<Awq>("awq");
  add_auto_round(registry);
}
