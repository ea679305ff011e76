// NVIDIA's Model Optimizer, whose config names an algorithm for the model or for each module.
#include <shardwright/text.hpp>

#include "compressed_tensors_keys.hpp"
#include "packed.hpp"
#include "scaled.hpp"

namespace shardwright::encodings {
namespace {

/// One for each way to store a weight.
constexpr std::array plain_algorithms{
    "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "mxfp4", "mxfp8", "w8a16", "w4a16_awq"};

Layout weights_by(const std::string& algorithm, const Data& size) {
  const auto group = [&](std::int64_t usual) { return size.is_null() ? usual : size.as_count(); };
  const auto has = [&](const char* word) { return algorithm.find(word) != std::string::npos; };
  if (has("nvfp4")) return nvfp4_layout(group(16), "_scale_2", false);
  if (has("mxfp")) return microscaled_layout(has("mxfp4") ? 4 : 8, group(32));
  if (has("w8a")) return {.form = {.is_float = false, .group = {1, 0}}, .value_dtype = DType::i8};
  if (has("awq")) {
    return {.form = {.is_float = false, .bits = 4, .is_packed = true, .packs_columns = true, .group = {1, group(128)}},
            .value_dtype = DType::u8};
  }
  return has("pb_wo") ? fp8_layout(group(128), group(128)) : fp8_layout(has("per_channel") ? 1 : 0, 0);
}

Layout layout_by(const std::string& algorithm, const Data& size, const TensorHeader& weight) {
  Layout layout = weights_by(algorithm, size);
  layout.squeezes_scales = true;
  layout.takes_input_factors = true;
  if (is_one_of(algorithm, {"fp8", "nvfp4", "nvfp4_awq", "w4a8_mxfp4_fp8", "w4a8_nvfp4_fp8", "w8a8_sq_per_channel"}))
    layout.for_activations = {{"input_scale"}};
  // The only experts that it leaves stacked are [experts, in, out]. These two algorithms follow the inputs there.
  if (weight.shape.size() == 3 && (!layout.global_ending.empty() || algorithm == "fp8_per_channel_per_token")) {
    std::swap(layout.form.group[0], layout.form.group[1]);
    layout.form.packs_columns = layout.form.is_packed;
  }
  return layout;
}

/// Older versions give the size of a group only among compressed-tensors' keys.
const Data& group_size_in(const Data& settings) {
  const Data::Table& groups = settings["config_groups"].as_table();
  return settings.has("group_size") || groups.size() != 1 ? settings["group_size"]
                                                          : groups[0].second["weights"]["group_size"];
}

class ModelOpt final : public Scaled {
 public:
  std::optional<KnownKeys> known_keys() const override { return modelopt_keys(); }
  std::vector<std::string> files() const override { return {"hf_quant_config.json"}; }
  Data config_from(const Data& file) const override { return file.has("quantization") ? file["quantization"] : file; }

  Data exempting(const Data& config, const std::vector<std::string>& weights) const override {
    Data result = with_listed(config, "ignore", weights);
    return config.has("exclude_modules") ? with_listed(result, "exclude_modules", weights) : result;
  }

 private:
  static bool is_mixed(const Data& config) { return lower(config.text("quant_algo")) == "mixed_precision"; }

  static Layout stated(const Data& settings, const TensorHeader& weight) {
    return layout_by(lower(settings.text("quant_algo", "fp8")), group_size_in(settings), weight);
  }

  /// One entry may stand for all of a layer's experts.
  const Data* entry_for(const std::string& module, const Data& config) const {
    const std::size_t at = module.find(".experts.");
    const std::string experts = at == std::string::npos ? module : module.substr(0, at) + ".experts";
    const Data& layers = config["quantized_layers"];
    if (layers.has(module)) return &layers[module];
    for (const auto& [name, settings] : layers.as_table()) {
      if (names().is(name, experts) || names().is(name, module)) return &settings;
    }
    return nullptr;
  }

  std::vector<Layout> layouts(const TensorHeader& weight, const Data& config) const override {
    const Data* own =
        config.has("quant_algo") && !is_mixed(config) ? &config : entry_for(module_of(weight.name), config);
    std::vector<Layout> all;
    if (own == nullptr) {
      for (const char* algorithm : plain_algorithms) all.push_back(layout_by(algorithm, {}, weight));
    } else {
      all.push_back(stated(*own, weight));
      // It takes the first dim for the channels, and in a stack those are the experts.
      if (weight.shape.size() == 3 && lower(own->text("quant_algo")) == "fp8_per_channel_per_token")
        all.push_back(layout_by("fp8", {}, weight));
    }
    return all;
  }

  std::optional<Layout> layout_by_name(const TensorHeader& weight, const Data& config) const override {
    const std::string module = module_of(weight.name);
    for (const char* key : {"ignore", "exclude_modules"}) {
      for (const Data& glob : config[key].as_list()) {
        if (names().fits_glob(glob.as_text(), module)) return std::nullopt;
      }
    }
    const Data* settings = is_mixed(config) ? entry_for(module, config) : &config;
    return settings != nullptr && settings->has("quant_algo") ? std::optional(stated(*settings, weight)) : std::nullopt;
  }
};

}  // namespace

void add_modelopt(Registry& registry) { registry.add<ModelOpt>("modelopt"); }

}  // namespace shardwright::encodings
