#include "checkpoint/description.hpp"

#include <fmt/format.h>

#include <array>

#include "base/text.hpp"
#include "checkpoint/config_keys.hpp"
#include "checkpoint/json_files.hpp"
#include "model/encoder.hpp"
#include "transfer/convert.hpp"

namespace shardwright {
namespace {

/// transformers 5 reads the first, and earlier versions the second.
constexpr std::array dtype_keys{"dtype", "torch_dtype"};

/// Also in nested configs, such as a multimodal model's `text_config`.
Data with_dtype(const Data& config, const std::string& name) {
  Data result = config;
  for (const auto& [key, value] : config.as_table()) {
    if (value.is_table() && key.ends_with("_config") && key != quantisation_key)
      result.set(key, with_dtype(value, name));
    if (value.is_text() && is_dtype_key(key)) result.set(key, name);
  }
  return result;
}

Data without_quantisation(const Data& config) {
  Data::Table rest;
  for (const auto& [key, value] : config.as_table()) {
    if (key != quantisation_key) rest.emplace_back(key, value.is_table() ? without_quantisation(value) : value);
  }
  return rest;
}

}  // namespace

bool is_dtype_key(std::string_view key) { return contains(dtype_keys, key); }

bool says_quantised(const Data& config) {
  return std::ranges::any_of(config.as_table(), [](const Data::Entry& entry) {
    return entry.second.is_table() && (entry.first == quantisation_key || entry.second.has(quantisation_key));
  });
}

void describe_dtype(StateDict& state, DType dtype, bool is_due) {
  if (state.config.is_null()) return;
  Data config = with_dtype(state.config, torch_name(dtype));
  if (is_due && !config.has(dtype_keys[0]) && !config.has(dtype_keys[1])) {
    for (const char* key : dtype_keys) config.set(key, torch_name(dtype));
  }
  replace_config(state, config, "the dtype of the weights");
}

void forget_quantisation(StateDict& state, const Registry& registry) {
  if (!state.config.is_null()) replace_config(state, without_quantisation(state.config), "since the weights are plain");
  for (const std::string& name : quantisation_files(registry)) {
    if (state.file(name) == nullptr) continue;
    remove_file(state, name);
    std::erase_if(state.account.changed, [&](const Account::Entry& entry) { return entry.name == name; });
    state.account.leave_out(name, "it describes a quantisation, and the weights are plain");
  }
}

void describe_task(StateDict& state, const Vocabulary& vocabulary) {
  const StateDict::Tensor* score = state.find("score.weight");
  const Data& classes = state.config["architectures"];
  if (score == nullptr || score->shape.size() != 2 || state.find(vocabulary.head) != nullptr || !classes.is_list() ||
      classes.as_list().size() != 1 || !classes.as_list().front().is_text())
    return;
  const std::string name = classes.as_list().front().as_text();
  const std::size_t task = std::min(name.rfind("ForCausalLM"), name.rfind("LMHeadModel"));
  constexpr std::int64_t max_labels = 100'000;
  if (task == std::string::npos || score->shape.front() > max_labels) return;
  Data config = state.config;
  const bool by_token = state.find("score.bias") != nullptr;
  config.set("architectures",
             std::vector{name.substr(0, task) + (by_token ? "ForTokenClassification" : "ForSequenceClassification")});
  Data::Table labels;
  Data::Table numbers;
  for (std::int64_t label = 0; label < score->shape.front(); ++label) {
    labels.emplace_back(std::to_string(label), fmt::format("LABEL_{}", label));
    numbers.emplace_back(fmt::format("LABEL_{}", label), label);
  }
  if (!config["id2label"].is_table() || config["id2label"].as_table().size() != labels.size()) {
    config.set("id2label", std::move(labels));
    config.set("label2id", std::move(numbers));
  }
  replace_config(state, config, "since a classifier takes the head's place");
}

}  // namespace shardwright
