#include "job/completeness.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "job/adapters.hpp"
#include "job/base_fit.hpp"
#include "model/reading.hpp"

namespace shardwright {
namespace {

bool has_trainers_names(const Context& context, const Input& input) {
  const Translation& translation = input.translation();
  return context.settings["names"] == Data(stored_names) || (translation.renames && !translation.is_applied);
}

void require_fit(const Input& input, const std::string& family) {
  try {
    input.model(family, {});
  } catch (const Error& problem) {
    Explanation explanation = problem.explanation();
    const bool has_doubt = !input.checkpoint().provenance->doubt.empty();
    explanation.works +=
        fmt::format("\n  if no rank's file is missing, --names stored{} writes the tensors as they are",
                    has_doubt ? " --assume-complete" : "");
    throw Error(problem.headline(), explanation);
  }
}

/// With no family, the table shows a lost rank, and the last block a lost stage.
bool has_configured_sizes(const Context& context, const Input& input) {
  const Data config = language_config(context.registry, input.opened().config);
  const StateDict::Tensor* table = input.state().find(input.vocabulary(input.state()).table);
  if (table == nullptr || !config["vocab_size"].is_int() || !config["hidden_size"].is_int()) return false;
  if (table->shape.size() != 2 || table->shape[0] < config["vocab_size"].as_int() ||
      table->shape[1] != config["hidden_size"].as_int())
    return false;
  if (!config["num_hidden_layers"].is_int()) return true;
  const std::string last = fmt::format(".{}.", config["num_hidden_layers"].as_int() - 1);
  return std::ranges::any_of(input.state().tensors, [&](const StateDict::Tensor& tensor) {
    return tensor.name.find(last) != std::string::npos;
  });
}

}  // namespace

void require_convertible(const Input& input) {
  const Translation& translation = input.translation();
  if (translation.refusal.empty()) return;
  throw Error(fmt::format("cannot convert {}", input.label()),
              {.cause = translation.refusal, .works = translation.remedy});
}

void require_gathered(const Input& input) {
  std::vector<std::string> empty;
  for (const StateDict::Tensor& tensor : input.state().tensors) {
    if (!tensor.is_training_state && tensor.shape == Shape{0} && tensor.name.ends_with(".weight"))
      empty.push_back(tensor.name);
  }
  if (empty.empty()) return;
  const std::string again =
      "save it again with the weights gathered (DeepSpeed: stage3_gather_16bit_weights_on_model_save)";
  throw Error(fmt::format("{} has {} with no values", input.label(), plural(std::ssize(empty), "empty weight")),
              {.cause = fmt::format("the shape is [0] for {}, as when ZeRO 3 or FSDP has not gathered them for saving",
                                    some_of(fold_numbered(empty), 2)),
               .works = is_adapter(input) ? again : "the trainer's own files of that step as the model; or " + again});
}

void require_complete(const Context& context, const Input& input) {
  require_base_fit(context, input);
  const auto& provenance = input.checkpoint().provenance;
  if (!provenance || provenance->doubt.empty() || context.settings.flag("assume_complete")) return;
  if (!input.state().config.is_null() && !has_trainers_names(context, input)) {
    if (const std::string family = input.family(); !family.empty()) return require_fit(input, family);
    if (has_configured_sizes(context, input)) return;
  }
  throw Error(fmt::format("nothing shows that {} is complete", input.label()),
              {.cause = provenance->doubt,
               .works = input.state().config.is_null() && !has_trainers_names(context, input)
                            ? "--base MODEL, whose config gives the sizes; or --assume-complete, if no file is missing"
                            : "--assume-complete, if no file is missing"});
}

void require_whole_model(const Context& context, const Input& input) {
  const Checkpoint& checkpoint = input.checkpoint();
  const bool has_ranks =
      std::ranges::any_of(checkpoint.files, [](const StoredFile& file) { return file.rank.has_value(); });
  if (!checkpoint.provenance || has_trainers_names(context, input) || (!has_ranks && !context.settings.has("base")))
    return;
  if (const std::string family = input.family(); !family.empty()) require_fit(input, family);
}

}  // namespace shardwright
