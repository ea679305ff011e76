#include <fmt/format.h>

#include <array>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "adapted.hpp"
#include "config_keys.hpp"
#include "description.hpp"
#include "tensors.hpp"
#include "tokenizer.hpp"

namespace shardwright::huggingface {
namespace {

/// The modules beside a model's body: those that give a task's scores, those that lead up to them, and those with which
/// it was pretrained.
constexpr std::array scoring_modules{"score",       "classifier",    "qa_outputs",      "classification_head",
                                     "logits_proj", "qa_classifier", "sequence_summary"};
constexpr std::array pooling_modules{"pooler", "pre_classifier", "head", "dense"};
constexpr std::array pretraining_modules{"lm_head",
                                         "embed_out",
                                         "cls",
                                         "predictions",
                                         "sop_classifier",
                                         "vocab_transform",
                                         "vocab_layer_norm",
                                         "vocab_projector",
                                         "lm_predictions",
                                         "mask_predictions",
                                         "generator_lm_head",
                                         "generator_predictions",
                                         "discriminator_predictions",
                                         "entity_predictions",
                                         "final_logits_bias",
                                         "pred_layer",
                                         "lm_loss"};

/// Their classes for every task have a pooler, even where it is not used.
constexpr std::array always_pooled_types{"bros", "canine", "fnet", "layoutlm", "layoutlmv2", "squeezebert", "tapas"};
/// Their `classifier` of sequences has no layer before it.
constexpr std::array unpooled_types{"ctrl", "layoutlmv2", "mobilebert", "perceiver"};

std::string first_word(const std::string& name) { return name.substr(0, name.find('.')); }
std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }
bool is_pooler(const std::string& name) { return ends_like("pooler.dense.*", name) && !is_in_block(name); }

const Parameter* whole_of(const TrainedTensor& trained) { return (trained.copy ? trained.copy : trained.values).get(); }

/// The end of the name of transformers' class; empty if the adapter does not say.
std::string task_class(const Data& config) {
  const std::string task = config["task_type"].is_text() ? config.text("task_type") : "";
  if (task == "SEQ_CLS") return "ForSequenceClassification";
  if (task == "TOKEN_CLS") return "ForTokenClassification";
  if (task == "QUESTION_ANS") return "ForQuestionAnswering";
  const Data& name = config["auto_mapping"].is_table() ? config["auto_mapping"]["base_model_class"] : Data();
  const std::size_t at = name.is_text() ? name.as_text().rfind("For") : std::string::npos;
  return at == std::string::npos ? "" : name.as_text().substr(at);
}

class TaskChange {
 public:
  TaskChange(const OpenModel& base, const Training& training, StateDict& state)
      : base_(base),
        training_(training),
        state_(state),
        type_(state.config["model_type"].is_text() ? state.config.text("model_type") : ""),
        task_(task_class(training.config)) {}

  bool is_due() const {
    return std::ranges::any_of(training_.tensors, [&](const TrainedTensor& trained) {
      const StateDict::Tensor* own = state_.find(trained.name);
      return whole_of(trained) != nullptr && contains(scoring_modules, first_word(trained.name)) &&
             (own == nullptr || own->shape != whole_of(trained)->shape());
    });
  }

  void run() {
    const Vocabulary vocabulary = base_.vocabulary(state_);
    const StateDict::Tensor* table = state_.find(vocabulary.table);
    const DType dtype =
        table != nullptr && is_convertible(table->dtype) ? table->dtype : main_dtype(state_).value_or(DType::f32);
    leave_out([&](const std::string& name) { return is_old_head(name, vocabulary); },
              "the head of the adapter's task takes its place");
    const bool pools =
        is_trained("classifier.weight") && (task_ == "ForSequenceClassification" || task_ == "ForMultipleChoice");
    const bool keeps_pooler = pools || task_.empty() || contains(always_pooled_types, type_) ||
                              (type_ == "big_bird" && task_ == "ForTokenClassification");
    if (!keeps_pooler) leave_out(is_pooler, "the adapter's task has no use for it");
    follow_prefix();
    for (const TrainedTensor& trained : training_.tensors) add(trained, dtype);
    if ((pools && !contains(unpooled_types, type_)) || type_.starts_with("modernbert")) require_pooling();
    if (!state_.config.is_null()) describe();
  }

 private:
  bool is_trained(const std::string& name) const {
    return std::ranges::count(training_.tensors, name, &TrainedTensor::name) > 0;
  }

  bool is_old_head(const std::string& name, const Vocabulary& vocabulary) const {
    const std::string word = first_word(name);
    if (contains(scoring_modules, word)) return !is_trained(name);
    return contains(pretraining_modules, word) || name == "decoder.weight" || name == "decoder.bias" ||
           (vocabulary.head != vocabulary.table && !vocabulary.head.empty() &&
            module_of(name) == module_of(vocabulary.head));
  }

  template <class Test>
  void leave_out(const Test& is_it, const char* why) {
    std::erase_if(state_.tensors, [&](const StateDict::Tensor& tensor) {
      if (tensor.is_training_state || !is_it(tensor.name)) return false;
      state_.account.leave_out(tensor.name, why);
      return true;
    });
  }

  /// A body that was saved alone has no prefix, and some classes for tasks call theirs by another.
  void follow_prefix() {
    const auto sample = std::ranges::find_if(training_.tensors, is_in_block, &TrainedTensor::name);
    if (sample == training_.tensors.end()) return;
    const std::string module = module_of(sample->name);
    const std::string to = first_word(module) + ".";
    const std::string rest = module.substr(to.size());
    std::set<std::string> prefixes;
    const auto see = [&](const std::string& name) {
      if (name.starts_with(rest)) prefixes.emplace();
      if (name.starts_with(to + "language_model." + rest)) prefixes.insert(to);
      if (const std::string own = first_word(name) + "."; name.starts_with(own + rest)) prefixes.insert(own);
    };
    for (const StateDict::Tensor& tensor : state_.tensors) see(tensor.name);
    for (const auto& entry : names_in_memory(base_.registry(), state_)) see(entry.first);
    if (prefixes.size() != 1 || prefixes.contains(to)) return;
    const std::string& from = *prefixes.begin();
    for (StateDict::Tensor& tensor : state_.tensors) {
      if (tensor.is_training_state || !tensor.name.starts_with(from) || is_trained(tensor.name)) continue;
      state_.account.change(tensor.name, fmt::format("put below `{}`, as the adapter's task has it", first_word(to)));
      tensor.name.replace(0, from.size(), to);
      tensor.entry.reset();
    }
  }

  void add(const TrainedTensor& trained, DType dtype) {
    const std::string word = first_word(trained.name);
    const bool scores = contains(scoring_modules, word);
    if (whole_of(trained) == nullptr || !(scores || contains(pooling_modules, word) || is_pooler(trained.name))) return;
    const auto own = std::ranges::find(state_.tensors, trained.name, &StateDict::Tensor::name);
    if (own != state_.tensors.end() && !scores) return;
    state_.account.change(trained.name, "of the head for the adapter's task");
    if (own == state_.tensors.end()) {
      state_.tensors.push_back(tensor_from(*whole_of(trained), trained.name, dtype));
    } else {
      *own = tensor_from(*whole_of(trained), trained.name, own->dtype);
    }
  }

  /// The run started that layer at random, and PEFT saves it only on request.
  void require_pooling() const {
    if (std::ranges::any_of(state_.tensors, [](const StateDict::Tensor& tensor) {
          return is_pooler(tensor.name) || contains(pooling_modules, first_word(tensor.name));
        }))
      return;
    throw Error("the adapter's classifier was trained on a pooler that was not saved",
                {.cause = fmt::format("{} has none, so the run made one up", base_.label()),
                 .works = "the base as that run had it, saved from transformers' class for the task; or an adapter "
                          "with the pooler in its modules_to_save"});
  }

  /// A decoder scores the last token that is not padding, so a run must give it the tokenizer's.
  Data pad_token_id() const {
    const StateDict& files = training_.adapter.state();
    Data stated = language_config(base_.registry(), files.config)["pad_token_id"];
    if (stated.is_int()) return stated;
    const std::string token = pad_token(files);
    const bool is_known = language_config(base_.registry(), state_.config).has("pad_token_id");
    if (token.empty() || (is_known && token == pad_token(state_))) return {};
    auto id = token_id(files, token);
    if (!id) id = token_id(state_, token);
    return id ? Data(*id) : Data();
  }

  void describe() {
    describe_task(state_, {}, task_);
    Data config = state_.config;
    const Data& trained = training_.adapter.state().config;
    const std::size_t labels = config.has("id2label") ? config["id2label"].as_table().size() : 2;
    if (trained["id2label"].is_table() && trained["id2label"].as_table().size() == labels) {
      for (const char* key : {"id2label", "label2id", "problem_type"}) {
        if (trained.has(key)) config.set(key, trained[key]);
      }
    }
    if (state_.find("score.weight") != nullptr && task_ == "ForTokenClassification" && !is_trained("score.bias"))
      config.set("token_classification_bias", false);
    if (const Data id = state_.find("score.weight") != nullptr ? pad_token_id() : Data(); !id.is_null())
      config = overridden(config, {{config.has("text_config") ? "text_config.pad_token_id" : "pad_token_id", id}});
    replace_config(state_, config, "as the adapter was trained");
    replace_config(state_, overridden(state_.config, base_.setting("set")), "as --set says");
  }

  const OpenModel& base_;
  const Training& training_;
  StateDict& state_;
  std::string type_;
  std::string task_;
};

}  // namespace

bool is_in_block(const std::string& name) { return without_numbers(name) != name; }

void adopt_task(const OpenModel& base, const Training& training, StateDict& state) {
  if (TaskChange change(base, training, state); change.is_due()) change.run();
}

}  // namespace shardwright::huggingface
