#include "schemes.hpp"

#include <array>
#include <map>
#include <shardwright/text.hpp>

namespace shardwright::encodings {
namespace {

constexpr std::int64_t usual_group = 128;

struct Preset {
  std::string format;
  Data weights;
  Data activations{};
};

Data with(Data table, const Data& more) {
  for (const auto& [key, value] : more.as_table()) table.set(key, value);
  return table;
}

Data numbers(const char* type, std::int64_t bits, const char* strategy, const Data& group = {}) {
  return {{"dynamic", false},     {"group_size", group}, {"num_bits", bits},
          {"strategy", strategy}, {"symmetric", true},   {"type", type}};
}

Data dynamic(Data arguments) { return with(std::move(arguments), {{"dynamic", true}}); }

void add_floats(std::map<std::string, Preset>& presets) {
  const auto mx = [](int bits) { return with(numbers("float", bits, "group", 32), {{"scale_dtype", "torch.uint8"}}); };
  const Data by_group = dynamic(numbers("float", 8, "group", usual_group));
  const Data by_token = dynamic(numbers("float", 8, "token"));
  const Data block = with(numbers("float", 8, "block"), {{"block_structure", Shape{usual_group, usual_group}}});
  presets["fp8-block"] = {"float-quantized", block, by_group};
  presets["fp8-dynamic"] = presets["fp8-channel"] = {"float-quantized", numbers("float", 8, "channel"), by_token};
  presets["fp8-tensor"] = {"float-quantized", numbers("float", 8, "tensor"), dynamic(numbers("float", 8, "tensor"))};
  presets["mxfp4"] = {"mxfp4-pack-quantized", mx(4), dynamic(mx(4))};
  presets["mxfp4a16"] = {"mxfp4-pack-quantized", mx(4)};
  presets["mxfp4xfp8"] = {"mxfp4-pack-quantized", mx(4), by_group};
  presets["mxfp8"] = {"mxfp8-quantized", mx(8), dynamic(mx(8))};
  presets["mxfp8a16"] = {"mxfp8-quantized", mx(8)};
  presets["nvfp4a16"] = {"nvfp4-pack-quantized",
                         with(numbers("float", 4, "tensor_group", 16), {{"scale_dtype", "torch.float8_e4m3fn"}})};
  presets["w4afp8"] = {"int-quantized", numbers("int", 4, "group", usual_group), by_token};
}

void add_integers(std::map<std::string, Preset>& presets) {
  const auto by_token = [](int bits) { return dynamic(numbers("int", bits, "token")); };
  for (int bits = 2; bits <= 8; ++bits) {
    const std::string stem = "w" + std::to_string(bits) + "a";
    const Data weights = numbers("int", bits, "group", usual_group);
    presets[stem + "16"] = {"pack-quantized", weights};
    presets[stem + "16-asym"] = {"pack-quantized", with(weights, {{"symmetric", false}})};
    presets[stem + "8"] = {"int-quantized", weights, by_token(8)};
    if (bits <= 4) presets[stem + "4"] = {"int-quantized", weights, by_token(4)};
  }
  presets["int8"] = presets["w8a8"] = {"int-quantized", numbers("int", 8, "channel"), by_token(8)};
  presets["int4"] = presets["w4a16"];
  presets["int4-asym"] = presets["w4a16-asym"];
}

/// A preset of grouped integers may end in another size, such as `-g32`, or in `-channel`.
std::optional<Preset> preset_named(const std::string& name) {
  std::map<std::string, Preset> presets;
  add_floats(presets);
  add_integers(presets);
  if (presets.contains(name)) return presets[name];
  const std::size_t dash = name.rfind('-');
  const auto found = presets.find(name.substr(0, dash));
  if (found == presets.end() || found->second.weights["group_size"] != Data(usual_group)) return std::nullopt;
  Preset preset = found->second;
  const std::string ending = name.substr(dash + 1);
  if (ending == "channel") {
    preset.weights = with(preset.weights, {{"group_size", {}}, {"strategy", "channel"}});
    return preset;
  }
  if (!contains(std::array{"g16", "g32", "g64", "g128", "g256"}, ending)) return std::nullopt;
  preset.weights.set("group_size", std::stoll(ending.substr(1)));
  return preset;
}

Data config_of(const Preset& preset) {
  const Data group{{"format", preset.format},
                   {"input_activations", preset.activations},
                   {"output_activations", {}},
                   {"targets", Data::List{"Linear"}},
                   {"weights", with(preset.weights, {{"observer", "memoryless_minmax"}})}};
  return {{"config_groups", Data{{"group_0", group}}},
          {"format", preset.format},
          {"global_compression_ratio", {}},
          {"ignore", Data::List()},
          {"kv_cache_scheme", {}},
          {"moe_sparsity_config", {}},
          {"quant_method", "compressed-tensors"},
          {"quantization_status", "compressed"},
          {"sparsity_config", Data::Table()},
          {"transform_config", Data::Table()},
          {"version", "0.20.1"}};
}

}  // namespace

std::vector<std::string> scheme_names() {
  return {"fp8-block", "fp8-channel", "fp8-tensor", "int4",  "int4-asym", "int4-g32", "int4-channel",
          "int8",      "mxfp4",       "mxfp8",      "nvfp4", "w8a16",     "w4a8",     "w4afp8"};
}

std::optional<NamedScheme> scheme_named(const std::string& name) {
  // These two calibrate a scale for each layer's input, which needs data.
  const std::map<std::string, std::pair<std::string, std::string>> twins{
      {"fp8", {"fp8-tensor", "activations are scaled as the model runs"}},
      {"nvfp4", {"nvfp4a16", "activations keep 16 bits"}}};
  const auto twin = twins.find(name);
  const std::optional<Preset> preset = preset_named(twin == twins.end() ? name : twin->second.first);
  if (!preset) return std::nullopt;
  NamedScheme scheme{config_of(*preset), preset->weights.integer("group_size", 1)};
  if (twin != twins.end()) {
    scheme.remark = "it is written as " + twin->second.first + ", in which " + twin->second.second +
                    ", since fixed scales for them would need calibration data";
  }
  return scheme;
}

}  // namespace shardwright::encodings
