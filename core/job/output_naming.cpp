#include "job/output_naming.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "checkpoint/namings/arguments.hpp"
#include "checkpoint/namings/copies.hpp"
#include "checkpoint/namings/naming_write.hpp"
#include "checkpoint/namings/row_shapes.hpp"
#include "plan/planner.hpp"

namespace shardwright {
namespace {

const Format& format_of(const Context& context, const std::string& name) {
  return context.registry.get<Format>(name, context.settings["output"]["format"].origin());
}

/// A run is resumed under the names that it was saved with.
bool keeps_spellings(const Context& context, const Input& input, const std::string& format) {
  const Translation& translation = input.translation();
  return format == input.format() && translation.is_applied && input.has_training_state() &&
         keeps_training_state(context, format) && !context.settings["output"].has("names") &&
         (translation.renames || input.family().empty());
}

/// Beside an optimizer's state, a format may carry the trainer's own record of its arguments, which is not rewritten.
void require_unchanged_model(const Convention& convention, const Input& input, const ArgumentChoices& choices) {
  const auto& provenance = input.checkpoint().provenance;
  if (!provenance) return;
  Account ignored;
  try {
    reconcile(convention.with({.config = convention.facts().config, .arguments = provenance->arguments, .own = true}),
              choices, ignored);
  } catch (const Error& problem) {
    throw Error(fmt::format("the training state of {} comes with arguments that describe another model", input.label()),
                {.cause = problem.explanation().cause, .works = "--weights-only, which writes new arguments"});
  }
}

Plan plan_named(const Context& context, const Convention& convention, const StateDict& state) {
  std::vector<PlannedTensor> tensors = cuts_of(convention, state);
  std::map<std::string, Shape> stages;
  for (const PlannedTensor& tensor : tensors) {
    if (!tensor.stages.empty()) stages[tensor.name] = tensor.stages;
  }
  if (!stages.empty() && context.settings.has("pipeline"))
    context.work.note(fmt::format("`{}` fixes its own stages, so the job's are not used", convention.name()));
  Plan cut = plan_given(context.registry, std::move(tensors), convention.facts().mesh);
  for (PlannedTensor& tensor : cut.tensors) {
    if (stages.contains(tensor.name)) tensor.stages = stages[tensor.name];
  }
  return cut;
}

}  // namespace

bool keeps_training_state(const Context& context, const std::string& format) {
  return format_of(context, format).holds_training_state() && !context.settings.flag("weights_only");
}

std::string output_naming(const Context& context, const Input& input, const std::string& format) {
  if (const Data& chosen = context.settings["output"]["names"]; !chosen.is_null()) return chosen.as_text();
  const std::string own = format_of(context, format).naming();
  return own.empty() && keeps_spellings(context, input, format) ? input.translation().naming : own;
}

std::pair<Plan, Provenance> apply_naming(const Context& context, const Input& input, const std::string& format,
                                         const Model& model, const Mesh& mesh, StateDict& state) {
  const std::string naming = output_naming(context, input, format);
  const Translation& translation = input.translation();
  const bool is_same = naming == translation.naming;
  // Tensors that kept the trainer's names need only be cut again.
  const bool needs_views = !is_same || translation.is_applied;
  const Data& chosen = context.settings["output"]["names"];
  Facts facts{.config = state.config,
              .arguments = is_same && input.checkpoint().provenance ? input.checkpoint().provenance->arguments : Data(),
              .mesh = mesh,
              .dtype = torch_dtype_of(state.tensors),
              .writing = true};
  for (const StateDict::Tensor& tensor : state.tensors) {
    facts.names.push_back(tensor.name);
    facts.shapes.edit()[tensor.name] = tensor.shape;
  }
  Convention convention(context.registry, chosen.is_null() ? Data(naming) : chosen, facts);
  const auto refuse = [&](const std::string& cause, const std::string& works) {
    return Error(fmt::format("cannot write {} as `{}`", input.label(), naming), {.cause = cause, .works = works});
  };
  if (needs_views && facts.config.is_null() && !convention["needs"].is_null())
    throw refuse("it has no config.json to give the number of heads, which is never guessed", "--base MODEL");
  if (const auto reasons = convention.reasons("unsupported"); needs_views && !reasons.empty())
    throw refuse("that naming does not describe " + join(reasons), "another format");
  if (needs_views && !convention.holds(convention["applies"]))
    throw refuse("that naming does not map the model type " + model_type_of(context.registry, facts.config).json(),
                 "another format");

  facts.arguments = arguments_to_store(convention, needs_views);
  convention = convention.with(facts);
  if (needs_views) {
    const bool is_resumed = keeps_spellings(context, input, format);
    leave_out_copies(convention, state, context.work);
    flatten_rows(convention, state);
    state = apply_views(convention, std::move(state),
                        {.spellings = is_resumed ? translation.spellings : std::set<std::string>(),
                         .keeps_unknown = is_same || convention["needs"].is_null()});
    const ArgumentChoices choices{.allowed = context.settings["allow_key"].as_texts()};
    is_resumed ? require_unchanged_model(convention, input, choices)
               : require_described(convention, choices, state.account);
    for (const std::string& note : convention.reasons("caveats")) context.work.note(note);
  }
  Plan cut = plan_named(context, convention, state);
  if (!needs_views) {
    // The tensors are still the model's, and so are its blocks and ties.
    Plan own = plan(context.registry, model, {}, {});
    cut = {mesh, own.family, std::move(cut.tensors), std::move(own.cells), std::move(own.ties)};
  }
  return {std::move(cut), Provenance{.naming = naming, .arguments = facts.arguments}};
}

}  // namespace shardwright
