// auto-round's own method. It borrows GPTQ's or AWQ's tensors for integers, and compressed-tensors' for floats.
#include <shardwright/text.hpp>

#include "integer_keys.hpp"
#include "packed.hpp"
#include "scaled.hpp"
#include "words.hpp"
#include "writing/recipes.hpp"

namespace shardwright::encodings {
namespace {

/// A module's entry in `extra_config` lists only where it differs from the model.
class Settings {
 public:
  Settings(const Data& own, const Data& config) : own_(own), config_(config) {}

  bool is_plain() const { return bits() > 8; }
  bool is_integer() const { return type().find("int") != std::string::npos; }

  Words words() const {
    const std::string format = packing_format();
    const bool is_awq = format.ends_with("awq");
    if (is_awq && bits() != 4) throw Error("AWQ's packing is read only with 4 bits");
    const Data& size = of("group_size");
    return {.bits = bits(),
            .group = size.is_null()                    ? 128
                     : size == Data(Words::all_inputs) ? Words::all_inputs
                                                       : size.as_count(),
            .is_awq = is_awq,
            .stores_zeros_less_one = format == "auto" || format.ends_with("gptq"),
            .has_index = format.ends_with("gptqmodel")};
  }

  Layout layout(DType dtype) const {
    const bool has_blocks = type().starts_with("mx") || type().starts_with("nv");
    if (bits() != 8 && (bits() != 4 || !has_blocks))
      throw Error("`" + type() + "` of " + std::to_string(bits()) + " bits is not implemented");
    Layout layout = has_blocks ? microscaled_layout(bits(), of("group_size").as_count()) : fp8(dtype);
    if (type().starts_with("nv")) layout = nvfp4_layout(of("group_size").as_count(), "_global_scale", true);
    if (bits() == 4) layout.value_ending = "_packed";
    if (has_blocks) layout.dims = {"out", "in"};
    if (of("act_bits").is_int() && of("act_bits").as_int() <= 8) {
      if (type().starts_with("nv")) layout.for_activations = {{"input_global_scale", DType::f32, {1}}};
      if (!has_blocks && of("act_dynamic") == Data(false)) layout.for_activations = {{"input_scale", dtype, {1}}};
    }
    return layout;
  }

 private:
  const Data& of(const char* key) const { return own_.has(key) ? own_[key] : config_[key]; }
  std::int64_t bits() const { return of("bits").is_null() ? 4 : of("bits").as_count(); }
  std::string type() const { return of("data_type").is_null() ? "int" : lower(of("data_type").as_text()); }

  std::string packing_format() const {
    // Before there was a key for the packing, this one named it, in ways that loaders now read differently.
    if (const Data& backend = config_["backend"]; !config_.has("packing_format") && backend.is_text() &&
                                                  !is_one_of(backend.as_text(), {"auto", ""}) &&
                                                  backend.as_text().find("gptq") == std::string::npos) {
      throw Error("the config has a `backend` and no `packing_format`",
                  {.where = backend.origin(), .works = "the `packing_format` that the weights were saved in"});
    }
    return lower(config_.text("packing_format", "auto"));
  }

  /// A `group_size` of 0 is the whole tensor, -1 a row, and two numbers a block.
  Layout fp8(DType dtype) const {
    const Data& size = of("group_size");
    const bool is_block = size.is_list() && size.as_list().size() == 2;
    Layout layout = is_block ? fp8_layout(size.as_list()[0].as_count(), size.as_list()[1].as_count())
                             : fp8_layout(size.as_int() == 0 ? 0 : 1, std::max<std::int64_t>(0, size.as_int()));
    layout.scale_dtype = dtype;
    layout.scale_ending = is_block ? "_scale_inv" : "_scale";
    layout.squeezes_scales = layout.form.group[0] == 1;
    return layout;
  }

  const Data& own_;
  const Data& config_;
};

class AutoRound final : public Scaled {
 public:
  std::optional<TensorHeader> weight_in(const TensorHeader& stored, const Data& config) const override {
    const auto weight = weight_in_words(stored);
    return weight ? weight : Scaled::weight_in(stored, config);
  }

  std::optional<Packing> packing(const TensorHeader& weight, const Data& config, const Find& stored) const override {
    const auto values = renamed(weight.name, "weight", "qweight");
    if (!values || weight.shape.size() != 2) return std::nullopt;
    const auto named = [&]() -> std::optional<Packing> {
      const auto own = settings_for(weight.name, config);
      return own && own->is_integer() ? std::optional(packed_as(own->words(), weight, stored)) : std::nullopt;
    };
    if (!stored) {
      const auto packing = named();
      return packing ? packing : Scaled::packing(weight, config, stored);
    }
    if (!stored(*values)) return Scaled::packing(weight, config, stored);
    std::vector<Words> distinct;
    std::vector<Packing> offered;
    for (const Settings& settings : all_settings(config)) {
      if (!settings.is_integer() || contains(distinct, settings.words())) continue;
      distinct.push_back(settings.words());
      offered.push_back(packed_as(distinct.back(), weight, stored));
    }
    return offered.empty() ? std::nullopt : writable_words(fitting(offered, stored, named), config);
  }

  void decode(const Packing& packing, const Data& config, const std::vector<Array>& packed,
              const Array& weight) const override {
    if (packing.decodes_as_stored) return Scaled::decode(packing, config, packed, weight);
    decode_words(packing, packed, weight);
  }

  Packer packer(const Packing& packing, const Data& config) const override {
    if (packing.decodes_as_stored) return Scaled::packer(packing, config);
    return packer_of(packing, writing_of_words(packing, config));
  }

  std::optional<KnownKeys> known_keys() const override { return auto_round_keys(); }

  Data exempting(const Data& config, const std::vector<std::string>& weights) const override {
    Data extra = config["extra_config"];
    for (const std::string& weight : weights) extra.set(module_of(weight), {{"bits", 16}, {"act_bits", 16}});
    Data result = config;
    if (!weights.empty()) result.set("extra_config", std::move(extra));
    return result;
  }

 private:
  /// Of the modules that are quantised. Neighbouring entries are mostly the same.
  static std::vector<Settings> all_settings(const Data& config) {
    std::vector<const Data*> entries{&config};
    for (const auto& entry : config["extra_config"].as_table()) {
      if (entry.second != *entries.back()) entries.push_back(&entry.second);
    }
    std::vector<Settings> all;
    for (const Data* entry : entries) {
      if (const Settings settings(*entry, config); !settings.is_plain()) all.push_back(settings);
    }
    return all;
  }

  std::vector<Layout> layouts(const TensorHeader& weight, const Data& config) const override {
    std::vector<Layout> all;
    for (const Settings& settings : all_settings(config)) {
      if (!settings.is_integer() && !contains(all, settings.layout(weight.dtype)))
        all.push_back(settings.layout(weight.dtype));
    }
    return all;
  }

  std::optional<Layout> layout_by_name(const TensorHeader& weight, const Data& config) const override {
    const auto own = settings_for(weight.name, config);
    return own && !own->is_integer() ? std::optional(own->layout(weight.dtype)) : std::nullopt;
  }

  bool is_in_blocks(const std::string& module, const Data& config) const {
    const Data& blocks = config["block_name_to_quantize"];
    if (blocks.is_null()) return true;
    return std::ranges::any_of(blocks.is_text() ? split(blocks.as_text(), ',') : blocks.as_texts(),
                               [&](const std::string& block) { return names().fits_glob(block + "*", module); });
  }

  /// An entry's key is a module's name, or else an expression that is found anywhere in it.
  const Data* entry_for(const std::string& module, const Data& config) const {
    const Data* found = nullptr;
    for (const auto& [key, entry] : config["extra_config"].as_table()) {
      if (names().is(key, module)) return &entry;
      const bool is_expression = key.find_first_of("*\\^$|([+?") != std::string::npos;
      if (found == nullptr && is_expression && names().matches(".*(?:" + key + ")", module)) found = &entry;
    }
    return found;
  }

  /// Nothing if the weight stays plain.
  std::optional<Settings> settings_for(const std::string& weight, const Data& config) const {
    const std::string module = module_of(weight);
    const Data* entry = entry_for(module, config);
    if (names().is_exempt(weight, config) || (entry == nullptr && !is_in_blocks(module, config))) return std::nullopt;
    const Settings settings(entry != nullptr ? *entry : config, config);
    return settings.is_plain() ? std::nullopt : std::optional(settings);
  }
};

}  // namespace

void add_auto_round(Registry& registry) { registry.add<AutoRound>("auto-round"); }

}  // namespace shardwright::encodings
