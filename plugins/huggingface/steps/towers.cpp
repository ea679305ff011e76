#include "towers.hpp"

#include <fmt/format.h>

#include <array>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "adapted.hpp"
#include "description.hpp"

namespace shardwright::huggingface {
namespace {

/// Empty if the config is a language model's own.
std::string language_key(const Data& conventions, const Data& config) {
  for (const std::string& key : conventions["nested"]["keys"].as_texts()) {
    if (config[key].is_table() && !config.has("num_hidden_layers")) return key;
  }
  return {};
}

/// Whether the tensors are a decoder's and its heads', and no others. With `is_inside`, they may also lie where a
/// multimodal model has them.
bool is_language_model(const StateDict& state, bool is_inside) {
  constexpr std::array starts{"model.layers.", "model.embed_tokens.", "model.norm.", "lm_head.", "score.", "mtp."};
  return std::ranges::all_of(state.tensors, [&](const StateDict::Tensor& tensor) {
    return tensor.is_training_state || (is_inside && contains(split(tensor.name, '.'), "language_model")) ||
           std::ranges::any_of(starts, [&](const char* start) { return tensor.name.starts_with(start); });
  });
}

/// The word of a name that calls a tower; empty if none does.
std::string tower_of(const std::vector<std::string>& patterns, const std::string& name) {
  for (const std::string& word : split(name, '.')) {
    if (is_digits(word)) break;
    if (ends_like_any(patterns, word)) return word;
  }
  return {};
}

/// The names of the base's towers, or without its weights, the keys of the config that describe them.
std::set<std::string> lacked_towers(const OpenModel& input) {
  const StateDict& state = input.state();
  const Data& conventions = conventions_in(input.registry());
  std::set<std::string> lacked;
  for (const char* key : {"vision_config", "audio_config"}) {
    if (state.config[key].is_table() && !state.config[key].as_table().empty()) lacked.insert(key);
  }
  if (lacked.empty() && language_key(conventions, state.config).empty()) return {};
  const StateDict base = input.base_tensors();
  if (base.tensors.empty())
    return is_language_model(state, true) && input.setting("drop").is_null() ? lacked : std::set<std::string>();
  lacked.clear();
  const std::vector<std::string> patterns = conventions["towers"].as_texts();
  for (const StateDict::Tensor& tensor : base.tensors) {
    const std::string tower = tower_of(patterns, tensor.name);
    if (!tower.empty() && !input.is_dropped(tensor.name)) lacked.insert(tower);
  }
  const auto see = [&](const std::string& name) {
    for (const std::string& word : split(name, '.')) lacked.erase(word);
  };
  for (const StoredTensor& tensor : input.checkpoint().tensors) see(tensor.name);
  if (lacked.empty()) return {};
  for (const auto& entry : names_in_memory(input.registry(), state)) see(entry.first);
  return lacked;
}

}  // namespace

void unnest_config(const OpenModel& input, StateDict& state) {
  const Registry& registry = input.registry();
  const Data& conventions = conventions_in(registry);
  const std::string key = language_key(conventions, state.config);
  const StateDict::Tensor* table = state.find("model.embed_tokens.weight");
  if (key.empty() || !input.setting("like").is_null() || table == nullptr || table->shape.empty() ||
      !is_language_model(state, false))
    return;
  const Data& outer = state.config;
  const Data type = language_config(registry, outer)["model_type"];
  const Data stem = type.is_text() ? conventions["nested"]["causal_classes"][type.as_text()] : Data();
  if (stem.is_null()) return;
  Data config = outer[key];
  config.set("model_type", type);
  config.set("architectures", std::vector{stem.as_text() + "ForCausalLM"});
  config.set("tie_word_embeddings", is_tied(registry, outer) || is_tied(registry, config));
  for (const char* shared :
       {"dtype", "torch_dtype", quantisation_key, "bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (config[shared].is_null() && !outer[shared].is_null()) config.set(shared, outer[shared]);
  }
  // Only a nested config may leave out its sizes.
  if (!config.has("vocab_size")) config.set("vocab_size", table->shape.front());
  const std::string family = input.likely_family(outer);
  if (!family.empty() && outline_of(registry, family, config).is_null()) return;
  config.set_origin(outer.origin());
  state.config = std::move(config);
  remove_file(state, config_name);
  state.account.change(std::string(config_name),
                       fmt::format("only its {}, since the run is the language model alone", key));
}

void require_towers(const OpenModel& input) {
  if ((!input.checkpoint().provenance && !input.has_base_config()) || input.is_adapter() ||
      input.state().config.is_null() || !input.setting("like").is_null() || input.settings().flag("assume_complete"))
    return;
  const std::set<std::string> lacked = lacked_towers(input);
  if (lacked.empty()) return;
  throw Error(fmt::format("{} lacks a tower of the model that its config describes", input.label()),
              {.cause = fmt::format("it has no tensors for {}, so a loader would make them up",
                                    join({lacked.begin(), lacked.end()})),
               .works = "--like MODEL, which takes them from the model that the run started from; or "
                        "--assume-complete, to write what there is"});
}

}  // namespace shardwright::huggingface
