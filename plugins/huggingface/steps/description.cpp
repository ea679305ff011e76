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

/// What the names of the model's classes start with. Empty if the config does not tell, or if it is a task's already
/// and that may stay.
std::string class_stem(const Data& config, bool has_other_task) {
  const std::string type = config["model_type"].is_text() ? config.text("model_type") : "";
  const Data& classes = config["architectures"];
  // These were published with none.
  if (classes.is_null() && (type == "deberta" || type == "deberta-v2"))
    return type == "deberta" ? "Deberta" : "DebertaV2";
  if (!classes.is_list() || classes.as_list().size() != 1 || !classes.as_list().front().is_text()) return {};
  const std::string& name = classes.as_list().front().as_text();
  for (const std::string_view ending : {"ForCausalLM", "ForMaskedLM", "ForPreTraining", "ForConditionalGeneration",
                                        "WithLMHeadModel", "LMHeadModel", "Model"}) {
    if (!name.ends_with(ending)) continue;
    const std::string stem = name.substr(0, name.size() - ending.size());
    // Where the multimodal model has a classifier too, that one has the plain name.
    constexpr std::array marked_types{"cohere_compass_text", "gemma3_text", "qwen3_5_text", "qwen4_text"};
    return contains(marked_types, type) && !stem.ends_with("Text") ? stem + "Text" : stem;
  }
  const std::size_t at = name.rfind("For");
  return has_other_task && at != std::string::npos ? name.substr(0, at) : "";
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

const StateDict::Tensor* task_head(const StateDict& state) {
  constexpr std::int64_t max_labels = 100'000;
  for (const char* name :
       {"score.weight", "classification_head.out_proj.weight", "classifier.out_proj.weight", "classifier.weight",
        "qa_outputs.weight", "logits_proj.weight", "classifier.linear_out.weight", "sequence_summary.summary.weight",
        "qa_classifier.qa_outputs.weight"}) {
    if (const StateDict::Tensor* head = state.find(name))
      return head->shape.size() == 2 && head->shape.front() <= max_labels ? head : nullptr;
  }
  return nullptr;
}

bool may_be_stale(const Data& config) {
  const auto letters = [](const std::string& name) {
    std::string kept = lower(name);
    std::erase_if(kept, [](char one) { return one == '_' || one == '-'; });
    return kept;
  };
  const std::string stem = letters(class_stem(config, false));
  if (stem.empty() || !config["model_type"].is_text()) return false;
  // Such as Qwen2ForRewardModel.
  const std::string type = letters(config.text("model_type"));
  const bool is_longer = stem.starts_with(type) && stem != type;
  return !is_longer || config["architectures"].is_null() ||
         !config["architectures"].as_list().front().as_text().ends_with("Model");
}

void describe_task(StateDict& state, const Vocabulary& vocabulary, const std::string& task) {
  const StateDict::Tensor* head = task_head(state);
  if (head == nullptr || state.find(vocabulary.head) != nullptr) return;
  Data config = state.config;
  if (const std::string stem = class_stem(config, !task.empty()); !stem.empty())
    config.set("architectures", std::vector{stem + (task.empty() ? task_of(state, head->name) : task)});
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
