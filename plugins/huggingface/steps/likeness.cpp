#include "likeness.hpp"

#include <fmt/format.h>

#include <shardwright/tables.hpp>

#include "config_keys.hpp"
#include "description.hpp"
#include "filling.hpp"
#include "tensors.hpp"

namespace shardwright::huggingface {
namespace {

constexpr const char* as_released = "as in the release";

/// The run's keys say what was trained, so the release gives only what lies around them.
void nest_config(const Registry& registry, const Data& released, StateDict& output) {
  const std::string key = nesting_key(registry, released, output.config);
  if (key.empty()) return;
  constexpr const char* tie_key = "tie_word_embeddings";
  const bool has_tie = is_tied(registry, output.config);
  Data config = released;
  config.set(key, without(output.config, {"architectures", "transformers_version"}));
  if (is_tied(registry, config) != has_tie || config.has(tie_key)) config.set(tie_key, has_tie);
  output.config = std::move(config);
  remove_file(output, config_name);
  output.account.change(std::string(config_name), fmt::format("the release's, with the run's own as its {}", key));
}

Data with_quantisation_of(const Data& released, Data config) {
  for (const auto& [key, value] : released.as_table()) {
    if (key == quantisation_key) {
      config.set(key, value);
    } else if (value.is_table() && config[key].is_table()) {
      config.set(key, with_quantisation_of(value, config[key]));
    }
  }
  return config;
}

void take_quantisation(const OpenModel& release, StateDict& output) {
  const Registry& registry = release.registry();
  forget_quantisation(output, registry);
  if (packed_tensor_in(registry, release.state()).empty()) return;
  // One entry stands for all its keys, and for any that earlier steps removed.
  std::erase_if(output.account.changed, [](const Account::Entry& entry) {
    return contains(split(entry.name, '.'), "json: quantization_config");
  });
  if (const Data config = with_quantisation_of(release.config(), output.config); config != output.config) {
    output.config = config;
    remove_file(output, config_name);
    output.account.change(fmt::format("{}: {}", config_name, quantisation_key), as_released);
  }
  for (const std::string& name : quantisation_files(registry)) {
    const SideFile* side = release.state().file(name);
    if (side == nullptr) continue;
    std::erase_if(output.account.left_out, [&](const Account::Entry& entry) { return entry.name == name; });
    output.files.push_back(*side);
    output.account.change(name, "taken from the release");
  }
}

void take_dtype(const OpenModel& release, StateDict& output) {
  const Data config = language_config(release.registry(), release.config());
  const Data& named = config.has("dtype") ? config["dtype"] : config["torch_dtype"];
  // Scales have a dtype of their own, and may well outnumber the plain weights.
  const bool has_scales = !packed_tensor_in(release.registry(), output).empty();
  const std::optional<DType> dtype = has_scales && named.is_text() ? parse_dtype(named.as_text()) : main_dtype(output);
  if (!dtype) return;
  const auto is_of_dtype = [](const Account::Entry& entry) {
    return entry.name.starts_with(config_name) && entry.name.ends_with("dtype");
  };
  describe_dtype(output, *dtype, named.is_text());
  // Earlier steps spoke of the unrounded weights.
  if (std::erase_if(output.account.changed, is_of_dtype) > 0)
    output.account.change(fmt::format("{}: dtype", config_name),
                          fmt::format("{}, {}", torch_name(*dtype), as_released));
}

void count_predictions(const Registry& registry, const Data& released, StateDict& output) {
  Data::Table keys = leaves_of(released);
  std::erase_if(keys, [&](const Data::Entry& leaf) {
    return !is_prediction_key(registry, last_key(leaf.first)) || contains(split(leaf.first, '.'), quantisation_key);
  });
  replace_config(output, overridden(output.config, std::move(keys)), "since the release gives its prediction layer");
}

/// Some releases keep a prediction layer in a file that no index lists.
void take_prediction_files(const StateDict& released, StateDict& output) {
  const auto predicts = [](const StateDict::Tensor& tensor) { return contains(split(tensor.name, '.'), "mtp"); };
  for (const SideFile& side : released.files) {
    if (!side.name.ends_with(".safetensors") || side.name.find("mtp") == std::string::npos ||
        output.file(side.name) != nullptr || std::ranges::any_of(output.tensors, predicts))
      continue;
    std::erase_if(output.account.left_out, [&](const Account::Entry& one) { return one.name.ends_with(side.name); });
    output.files.push_back(side);
    output.account.change(side.name, "taken from the release, since the run has no prediction layer");
  }
}

}  // namespace

bool is_prediction_key(const Registry& registry, std::string_view key) {
  return ends_like_any(conventions_in(registry)["prediction"]["keys"].as_texts(), key);
}

std::string nesting_key(const Registry& registry, const Data& outer, const Data& inner) {
  if (outer["model_type"] == inner["model_type"]) return {};
  for (const std::string& key : conventions_in(registry)["nested"]["keys"].as_texts()) {
    if (outer[key].is_table() && !inner.has(key)) return key;
  }
  return {};
}

void describe_like(const OpenModel& release, bool takes_predictions, StateDict& output) {
  // Without a base, the release has already served as one.
  if (release.settings().has("base")) fill_gaps(output, release.state());
  nest_config(release.registry(), release.config(), output);
  take_quantisation(release, output);
  take_dtype(release, output);
  if (takes_predictions) count_predictions(release.registry(), release.config(), output);
  take_prediction_files(release.state(), output);
}

}  // namespace shardwright::huggingface
