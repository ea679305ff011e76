// From an open checkpoint to a planned model.

#include <fmt/format.h>

#include "base/text.hpp"
#include "formats/side_files.hpp"
#include "job/adapters.hpp"
#include "job/family_choice.hpp"
#include "job/input.hpp"
#include "job/stage_plan.hpp"
#include "model/encoder.hpp"
#include "model/family.hpp"
#include "model/tree.hpp"
#include "sharding/axes.hpp"

namespace shardwright {
namespace {

constexpr std::string_view no_family = "none";

struct Recipe {
  /// Serves if the checkpoint has none of its own.
  std::string usual_family{};
  const std::vector<Rule>& rules;
  Joining joining = Joining::attach;
  bool with_mutators = true;
  /// Leaves dequantised and folded weights as f32.
  bool is_exact = false;
};

std::string advice_for(const Context& context, const Input& input) {
  std::vector<std::string> names;
  for (const StoredTensor& tensor : input.checkpoint().tensors) names.push_back(tensor.name);
  return unknown_type_advice(context.registry, language_config(context.registry, input.config()), names);
}

Model describe_own(const Input& input, const Recipe& recipe) {
  const std::string own = input.family();
  Model model = input.model(own.empty() ? recipe.usual_family : own, recipe.rules);
  if (model.family.empty()) input.note_unknown_type();
  return model;
}

std::map<std::string, DType> dtypes_in(const Module& root) {
  std::map<std::string, DType> dtypes;
  for_each_node<Parameter>(root, [&](const Parameter& parameter) { dtypes[parameter.name] = parameter.dtype; });
  return dtypes;
}

void note_uncast(const Module& root, Work& work) {
  std::int64_t weights = 0;
  for_each_node<Parameter>(root, [&](const Parameter& parameter) { weights += parameter.encoded ? 1 : 0; });
  if (weights > 0)
    work.note(fmt::format("{} and their scales are not cast; --dequantise makes them plain",
                          plural(weights, "quantised weight")));
}

/// Dequantises, joins the adapter, runs the job's mutators, and only then rounds.
void change(Model& model, const Context& context, const Input& base, const Input* adapter, const Recipe& recipe) {
  const Data& output = context.settings["output"];
  const bool folds = adapter != nullptr && recipe.joining == Joining::fold;
  std::map<std::string, DType> dtypes = folds ? dtypes_in(*model.root) : std::map<std::string, DType>{};
  if (output.flag("dequantise") || (folds && recipe.is_exact)) {
    const DType usual = config_dtype(language_config(context.registry, base.config()));
    for (const std::string& name : dequantise(*model.root)) dtypes[name] = usual;
  }
  if (adapter != nullptr) join_adapter(model, context.registry, *adapter, recipe.joining);
  if (recipe.with_mutators) run_mutators(model, context.registry, context.settings);
  if (output.has("dtype")) note_uncast(*model.root, context.work);
  if (dtypes.empty() || output.has("dtype") || recipe.is_exact) return;
  for_each_node<Parameter>(*model.root, [&](Parameter& parameter) {
    const auto dtype = dtypes.find(parameter.name);
    if (dtype != dtypes.end() && parameter.dtype == DType::f32 && dtype->second != DType::f32)
      parameter = *cast(parameter, dtype->second);
  });
}

struct NoBase final : Error {
  using Error::Error;
};

Input open_base(const Context& context, const Input& adapter) {
  try {
    return {context, "base"};
  } catch (const Error& problem) {
    throw NoBase(fmt::format("cannot open the base model of the adapter {}: {}", adapter.label(), problem.what()),
                 {.works = "--base MODEL"});
  }
}

/// An adapter's tree is its base's, with its own tensors joined in.
Model adapter_model(const Context& context, const Input& adapter, const Recipe& recipe) {
  if (context.settings.has("adapter"))
    throw Error(fmt::format("{} is an adapter itself, so it cannot take another", adapter.label()));
  const Data settings = with_base(context, adapter);
  const Context own = context.with(settings);
  const Input base = open_base(own, adapter);
  if (!context.settings.has("base"))
    context.work.note(fmt::format("the adapter's base model is {}", base.path().string()));
  Model model = describe_own(base, recipe);
  change(model, own, base, &adapter, recipe);
  if (recipe.joining == Joining::fold) return model;
  for_each_node<Parameter>(*model.root, [&](const Parameter& parameter) {
    if (!model.added.contains(parameter.name)) model.borrowed.insert(parameter.name);
  });
  return model;
}

std::unique_ptr<Input> adapter_for(const Context& context, const Input& model) {
  return context.settings.has("adapter") && !model.is_output() ? std::make_unique<Input>(context, "adapter") : nullptr;
}

Model prepared(const Context& context, const Input& input, const Recipe& recipe) {
  if (is_adapter(input)) return adapter_model(context, input, recipe);
  Model model = describe_own(input, recipe);
  change(model, context, input, adapter_for(context, input).get(), recipe);
  return model;
}

/// What is written from a model has its adapter folded in. An adapter that is the model itself is only cut.
Joining joining_to_write(const Input& input) { return is_adapter(input) ? Joining::attach : Joining::fold; }

PlannedModel plan_anew(const Context& context, const Input& input, Joining joining) {
  const Data settings = with_stage_plan(context.settings, context.registry);
  const Choices choices = read_choices(settings, context.registry);
  const auto& stored = input.checkpoint().plan;
  return make_plan(prepared(context, input, {.rules = choices.rules, .joining = joining}), context.registry, settings,
                   choices, stored ? &*stored : nullptr);
}

}  // namespace

void Input::note_unknown_type() const {
  try {
    if (!context_.settings.has("family") && family().empty() && !is_adapter(*this) && config().has("model_type"))
      context_.work.note(advice_for(context_, *this));
  } catch (const Error&) {
    // A config that cannot be read is reported by whatever needs it.
    return;
  }
}

std::string Input::family() const {
  const Registry& registry = context_.registry;
  if (const Data& chosen = context_.settings["family"]; !chosen.is_null()) {
    if (chosen.as_text() == no_family) return {};
    registry.get<Family>(chosen.as_text(), chosen.origin());
    return chosen.as_text();
  }
  if (is_adapter(*this)) return {};
  const auto& stored = checkpoint().plan;
  if (stored && contains(registry.names<Family>(), stored->family)) return stored->family;
  const Data type = language_config(registry, config())["model_type"];
  const std::vector<std::string> names =
      type.is_text() ? families_for(registry, type.as_text()) : std::vector<std::string>{};
  if (names.size() > 1) {
    throw Error(fmt::format("the families {} all claim the model type `{}`", join(names), type.as_text()),
                {.works = "choose one with --family"});
  }
  return names.empty() ? "" : names.front();
}

Model Input::model(const std::string& family, const std::vector<Rule>& rules) const {
  const Registry& registry = context_.registry;
  const Data& output = context_.settings["output"];
  // Whole tensors can be moved about in ignorance of how they are packed.
  const bool needs_config = !family.empty() || !rules.empty() || output.has("dtype") || output.flag("dequantise") ||
                            context_.settings.has("mutator") || context_.settings.has("adapter");
  const Data settings = needs_config ? language_config(registry, config()) : Data();
  if (!family.empty() && settings.is_null())
    throw Error(fmt::format("{} has no {}", label_, config_name),
                {.cause = fmt::format("the family `{}` takes its sizes from it", family)});
  if (family.empty() && checkpoint().tensors.empty())
    throw Error(fmt::format("{} has no weights, and {}", label_, advice_for(context_, *this)));
  return describe(registry, stored_parameters(*this), settings, family, rules);
}

PlannedModel Input::plan() const {
  try {
    return plan_anew(context_, *this, joining_to_write(*this));
  } catch (const NoBase&) {
    if (!checkpoint().plan || context_.settings.has("base")) throw;
  }
  context_.work.note(
      "the adapter's base model is not found, so its tensors are cut as they were; --base MODEL names it");
  Model alone = model({}, {});
  run_mutators(alone, context_.registry, context_.settings);
  return make_plan(alone, context_.registry, with_stage_plan(context_.settings, context_.registry), {},
                   &*checkpoint().plan);
}

PlannedModel Input::plan_or_stored() const {
  const Data& settings = context_.settings;
  const auto& stored = checkpoint().plan;
  const auto is_given = [&](const char* key) { return settings.has(key); };
  if (!stored || std::ranges::any_of(std::array{"pipeline", "patterns", "rule"}, is_given) ||
      !std::ranges::all_of(settings["mesh"].as_table(), cuts_no_weights, &Data::Entry::first)) {
    return plan_anew(context_, *this, Joining::attach);
  }
  return adopt_plan(prepared(context_, *this, {.rules = {}}), context_.registry, *stored, settings["mesh"]);
}

PlannedModel Input::plan_uncut(const std::string& usual_family, bool with_mutators, Joining joining) const {
  return make_plan(prepared(context_, *this, {usual_family, {}, joining, with_mutators, true}), context_.registry, {},
                   {}, nullptr);
}

PlannedModel Input::plan_whole() const {
  const Data& settings = context_.settings;
  // Only a family knows which way round a layer keeps its matrix.
  const bool needs_family = settings.has("adapter") || settings["output"].flag("dequantise");
  Model whole = model(needs_family ? family() : "", {});
  change(whole, context_, *this, adapter_for(context_, *this).get(), {.rules = {}, .joining = Joining::fold});
  return make_plan(whole, context_.registry, {}, {}, nullptr);
}

}  // namespace shardwright
