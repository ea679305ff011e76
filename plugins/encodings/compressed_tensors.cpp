// compressed-tensors, which llmcompressor writes: groups of modules, each with a scheme of its own.
#include <shardwright/text.hpp>
#include <tuple>

#include "compressed_tensors_keys.hpp"
#include "packed.hpp"
#include "scaled.hpp"
#include "writing/schemes.hpp"

namespace shardwright::encodings {
namespace {

std::string strategy_of(const Data& arguments) {
  const std::int64_t size = arguments.integer("group_size", 0);
  return lower(arguments.text("strategy", size > 0 ? "group" : size < 0 ? "channel" : "tensor"));
}

std::array<std::int64_t, 2> group_of(const Data& weights) {
  const std::string strategy = strategy_of(weights);
  if (strategy == "tensor") return {0, 0};
  if (strategy == "channel") return {1, 0};
  if (strategy != "block") return {1, weights.at("group_size").as_count()};
  const Data& block = weights.at("block_structure");
  Data::List sizes = block.is_text() ? Data::List{} : block.as_list();
  for (const std::string& size : split(block.is_text() ? block.as_text() : "", 'x')) {
    if (is_digits(size) && size.size() < 10) sizes.emplace_back(std::stoll(size));
  }
  if (sizes.size() != 2) throw Error("`block_structure` is not two numbers", {.where = block.origin()});
  return {sizes[0].as_count(), sizes[1].as_count()};
}

/// Empty if it has to follow from the scheme.
std::string format_of(const Data& scheme, const Data& config) {
  const std::string format = lower(scheme.text("format", config.text("format")));
  return format == "mixed-precision" ? "" : format;
}

Layout float_layout(const Data& weights, const std::string& format, DType dtype) {
  const std::int64_t bits = weights.integer("num_bits", 8);
  if (bits != 4 && bits != 6 && bits != 8)
    throw Error("there are no floats of " + std::to_string(bits) + " bits", {.where = weights.origin()});
  const bool is_global = strategy_of(weights) == "tensor_group";
  const bool has_exponents = format.starts_with("mxfp") || weights.text("scale_dtype").ends_with("uint8");
  Layout layout = bits == 4 && is_global      ? nvfp4_layout(0, "_global_scale", true)
                  : bits < 8 || has_exponents ? microscaled_layout(bits)
                                              : Layout{.scale_dtype = dtype};
  if (bits < 8) layout.value_ending = "_packed";
  return layout;
}

Layout integer_layout(const Data& scheme, const std::string& format, DType dtype) {
  const bool is_packed = format.empty() ? !scheme.has("input_activations") : format == "pack-quantized";
  return {.form = {.is_float = false,
                   .bits = scheme["weights"].integer("num_bits", 8),
                   .is_packed = is_packed,
                   .is_offset = is_packed},
          .value_dtype = is_packed ? DType::i32 : DType::i8,
          .value_ending = is_packed ? "_packed" : "",
          .scale_dtype = dtype,
          .has_shape = is_packed};
}

/// What calibration leaves beside a weight, for the module's input or output.
void add_calibrated(Layout& layout, const Data& scheme, const std::string& side, DType dtype) {
  const Data& arguments = scheme[side + "_activations"];
  if (!arguments.is_table() || arguments["dynamic"] == Data(true)) return;
  if (strategy_of(arguments) == "tensor_group")
    layout.for_activations.push_back({side + "_global_scale", DType::f32, {1}});
  if (arguments["dynamic"].is_text()) return;
  layout.for_activations.push_back({side + "_scale", dtype, {1}});
  if (!arguments.flag("symmetric", true))
    layout.for_activations.push_back(
        {side + "_zero_point", arguments.text("type") == "float" ? DType::f8_e4m3 : DType::i8, {1}});
}

/// Scales have the dtype that the weight had.
std::optional<Layout> layout_of(const Data& scheme, const Data& config, DType dtype) {
  const Data& weights = scheme["weights"];
  if (!weights.is_table()) return std::nullopt;
  const std::string format = format_of(scheme, config);
  Layout layout = lower(weights.text("type")) == "float" ? float_layout(weights, format, dtype)
                                                         : integer_layout(scheme, format, dtype);
  layout.form.group = group_of(weights);
  layout.form.is_symmetric = weights.flag("symmetric", true);
  const Data& order = weights["actorder"];
  layout.has_order = layout.form.group[1] > 0 &&
                     (order.is_text() ? is_one_of(lower(order.as_text()), {"group", "dynamic"}) : order == Data(true));
  add_calibrated(layout, scheme, "input", dtype);
  add_calibrated(layout, scheme, "output", dtype);
  return layout;
}

/// A target may be the name of a module's class, which a checkpoint does not record.
std::string_view class_of(const std::string& module) {
  const std::string_view name = last_name(module);
  const bool is_table = name.starts_with("embed_tokens") || name.ends_with("embeddings") ||
                        is_one_of(name, {"wte", "wpe", "embed", "embed_in", "embedding", "embed_positions"});
  return is_table ? "Embedding" : "Linear";
}

class CompressedTensors final : public Scaled {
 public:
  std::optional<KnownKeys> known_keys() const override { return compressed_tensors_keys(); }
  Data exempting(const Data& config, const std::vector<std::string>& weights) const override {
    return with_listed(config, "ignore", weights);
  }
  std::optional<NamedScheme> scheme(const std::string& name) const override { return scheme_named(name); }
  std::vector<std::string> schemes() const override { return scheme_names(); }

 private:
  Quantiser quantiser() const override { return Quantiser::llmcompressor; }

  std::vector<Layout> layouts(const TensorHeader& weight, const Data& config) const override {
    std::vector<Layout> all;
    for (const auto& group : config["config_groups"].as_table()) {
      const auto layout = layout_of(group.second, config, weight.dtype);
      if (layout && !contains(all, *layout)) all.push_back(*layout);
    }
    return all;
  }

  std::optional<Layout> layout_by_name(const TensorHeader& weight, const Data& config) const override {
    const Data* scheme = scheme_for(module_of(weight.name), config);
    if (scheme == nullptr || format_of(*scheme, config) == "dense") return std::nullopt;
    return layout_of(*scheme, config, weight.dtype);
  }

  /// 0 for its name, 1 for an expression and 2 for its class. Nothing if the target is another module.
  std::optional<int> closeness(const std::string& target, const std::string& module) const {
    if (target.starts_with("re:")) return names().matches(target.substr(3), module) ? std::optional(1) : std::nullopt;
    if (names().is(target, module)) return 0;
    return target == class_of(module) ? std::optional(2) : std::nullopt;
  }

  /// The closest target wins, and among expressions the first in alphabetical order. A target that two groups list
  /// belongs to the later one.
  const Data* scheme_for(const std::string& module, const Data& config) const {
    for (const Data& ignored : config["ignore"].as_list()) {
      if (closeness(ignored.as_text(), module)) return nullptr;
    }
    const Data* chosen = nullptr;
    std::tuple<int, std::string> best;
    for (const auto& group : config["config_groups"].as_table()) {
      for (const Data& target : group.second["targets"].as_list()) {
        const auto close = closeness(target.as_text(), module);
        if (!close || (chosen != nullptr && best < std::tuple(*close, target.as_text()))) continue;
        best = {*close, target.as_text()};
        chosen = &group.second;
      }
    }
    return chosen;
  }
};

}  // namespace

void add_compressed_tensors(Registry& registry) { registry.add<CompressedTensors>("compressed-tensors"); }

}  // namespace shardwright::encodings
