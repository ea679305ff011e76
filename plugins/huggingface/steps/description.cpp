#include "description.hpp"

#include <fmt/format.h>

#include <array>
#include <shardwright/config.hpp>
#include <shardwright/text.hpp>

#include "config_keys.hpp"
#include "tensors.hpp"

namespace shardwright::huggingface {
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

/// A head for whole sequences has no bias in a decoder, and a layer before it in an encoder.
std::string task_of(const StateDict& state, const std::string& head) {
  if (head.starts_with("qa_outputs")) return "ForQuestionAnswering";
  const auto pools = [](const StateDict::Tensor& tensor) {
    return tensor.name.find("pooler.") != std::string::npos || tensor.name.starts_with("pre_classifier.") ||
           tensor.name.starts_with("head.dense.");
  };
  const bool by_token = head == "score.weight"
                            ? state.find("score.bias") != nullptr
                            : head == "classifier.weight" && std::ranges::none_of(state.tensors, pools);
  return by_token ? "ForTokenClassification" : "ForSequenceClassification";
}

}  // namespace

bool is_dtype_key(std::string_view key) { return contains(dtype_keys, key); }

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
  constexpr std::int64_t max_labels = 100'000;
  const StateDict::Tensor* head = nullptr;
  for (const char* name : {"qa_outputs.weight", "classifier.weight", "classifier.out_proj.weight",
                           "classification_head.out_proj.weight", "score.weight"}) {
    if (const StateDict::Tensor* found = state.find(name)) head = found;
  }
  if (head == nullptr || head->shape.size() != 2 || head->shape.front() > max_labels ||
      state.find(vocabulary.head) != nullptr)
    return;
  Data config = state.config;
  const Data& classes = state.config["architectures"];
  if (classes.is_list() && classes.as_list().size() == 1 && classes.as_list().front().is_text()) {
    const std::string& name = classes.as_list().front().as_text();
    for (const std::string_view ending :
         {"ForCausalLM", "ForMaskedLM", "ForPreTraining", "ForConditionalGeneration", "LMHeadModel", "Model"}) {
      if (!name.ends_with(ending)) continue;
      config.set("architectures",
                 std::vector{name.substr(0, name.size() - ending.size()) + task_of(state, head->name)});
      break;
    }
  }
  const Data& counted = config["num_labels"];
  const std::int64_t before = config["id2label"].is_table() ? std::ssize(config["id2label"].as_table())
                              : counted.is_int()            ? counted.as_int()
                                                            : 2;
  if (before != head->shape.front()) {
    Data::Table labels;
    Data::Table numbers;
    for (std::int64_t label = 0; label < head->shape.front(); ++label) {
      labels.emplace_back(std::to_string(label), fmt::format("LABEL_{}", label));
      numbers.emplace_back(fmt::format("LABEL_{}", label), label);
    }
    if (counted.is_int()) config.set("num_labels", head->shape.front());
    config.set("id2label", std::move(labels));
    config.set("label2id", std::move(numbers));
  }
  replace_config(state, config, fmt::format("since {} is the head", head->name));
}

}  // namespace shardwright::huggingface
