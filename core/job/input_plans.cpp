// From an open checkpoint to a model, and to its plan.

#include <fmt/format.h>

#include <shardwright/stage_plan.hpp>
#include <shardwright/text.hpp>

#include "checkpoint/tensors.hpp"
#include "checkpoint/tree_watch.hpp"
#include "job/abridging.hpp"
#include "job/adapters.hpp"
#include "job/family_choice.hpp"
#include "job/input.hpp"
#include "model/cast.hpp"
#include "model/encoder.hpp"
#include "model/family.hpp"
#include "model/tree.hpp"
#include "plan/planner.hpp"
#include "registry/ledger.hpp"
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
  /// Dequantises, whether or not the job says so.
  bool is_plain = false;
};

std::string advice_for(const Context& context, const Input& input) {
  return unknown_type_advice(context.registry, language_config(context.registry, input.config()),
                             parameters_of(input.state()));
}

Model describe_own(const Input& input, const Recipe& recipe) {
  const std::string own = input.family();
  Model model = input.model(own.empty() ? recipe.usual_family : own, recipe.rules);
  if (model.family.empty()) input.note_unknown_type();
  return model;
}

/// By path too, since a fold may give a tied head a tensor of its own.
std::map<std::string, DType> dtypes_in(const Module& root) {
  std::map<std::string, DType> dtypes;
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    if (const auto* parameter = node_as<Parameter>(*node)) dtypes[path] = dtypes[parameter->name] = parameter->dtype;
    return true;
  });
  return dtypes;
}

void note_uncast(const Module& root, DType dtype, Work& work) {
  std::int64_t weights = 0;
  std::vector<std::string> precise;
  for_each_node<Parameter>(root, [&](const Parameter& parameter) {
    weights += parameter.encoded && !parameter.encoded->is_for_activations ? 1 : 0;
    if (parameter.keeps_precision && parameter.dtype != dtype) precise.push_back(parameter.name);
  });
  if (weights > 0)
    work.note(fmt::format("{} and their scales are not cast; --dequantise makes them plain",
                          plural(weights, "quantised weight")));
  if (!precise.empty())
    work.note("not cast, since rounding would change what the model does: " + some_of(fold_numbered(precise)));
}

void run_job_mutators(Model& model, const Context& context) {
  const Data& dtype = context.settings["output"]["dtype"];
  if (context.settings.has("mutator")) {
    const TreeWatch watch(*model.root);
    mutate(model, context.registry, context.settings["mutator"]);
    watch.account_for(*model.root, "changed by the job's mutators", "removed by the job's mutators", context.account);
  }
  if (dtype.is_null()) return;
  const TreeWatch watch(*model.root);
  mutate(model, context.registry, cast_to(dtype));
  watch.account_for(*model.root, "cast to " + lower(name_of(float_dtype_from(dtype))), "", context.account);
  note_uncast(*model.root, float_dtype_from(dtype), context.work);
}

/// Dequantises, joins the adapter, runs the job's mutators, and only then rounds.
void change(Model& model, const Context& context, const Input& base, const Input* adapter, const Recipe& recipe) {
  const Data& output = context.settings["output"];
  const bool folds = adapter != nullptr && recipe.joining == Joining::fold;
  if (adapter != nullptr) show_tied_head(model, context.registry, base, *adapter);
  if (folds) refuse_unseen_tie(model, context, base, *adapter);
  std::map<std::string, DType> dtypes = folds ? dtypes_in(*model.root) : std::map<std::string, DType>{};
  if (output.flag("dequantise") || recipe.is_plain || (folds && recipe.is_exact)) {
    const DType usual = config_dtype(context.registry, language_config(context.registry, base.config()));
    const TreeWatch watch(*model.root);
    for (const std::string& name : dequantise(*model.root)) dtypes[name] = usual;
    watch.account_for(*model.root, "dequantised", "it served the quantisation, which --dequantise undoes",
                      context.account);
  }
  if (adapter != nullptr) {
    const TreeWatch watch(*model.root);
    join_adapter(model, context, base, *adapter, recipe.joining);
    if (folds) watch.account_for(*model.root, "the adapter is folded in", "the adapter replaces it", context.account);
  }
  if (recipe.with_mutators) run_job_mutators(model, context);
  if (dtypes.empty() || output.has("dtype") || recipe.is_exact) return;
  for_each_node<Parameter>(*model.root, [&](Parameter& parameter) {
    const auto dtype = dtypes.find(parameter.name);
    if (dtype != dtypes.end() && parameter.dtype == DType::f32 && dtype->second != DType::f32)
      parameter = *cast(parameter, dtype->second);
  });
}

/// The config by which the tensors are decoded. Some quantisers keep theirs in a file of its own.
Data decoding_config(const Context& context, const Input& input, const StateDict& state,
                     const StoredParameters& stored) {
  const Registry& registry = context.registry;
  Data config = language_config(registry, &state == &input.state() ? input.config() : state.config);
  const std::string packed = packed_tensor_in(registry, stored);
  const std::string quantisation_key = config_key(registry, "quantisation");
  Data scheme = config[quantisation_key];
  if (!packed.empty())
    scheme = quantisation_from(
        registry, [&](const std::string& file) { return read_json(state, file); }, scheme);
  if (!scheme.is_null()) {
    config.set(quantisation_key, without_keys(registry, scheme, context.settings["allow_key"].as_texts()));
  } else if (const bool dequantises = context.settings["output"].flag("dequantise") || input.is_repacked();
             !packed.empty() && (dequantises || has_weight_scales(registry, stored))) {
    throw Error(fmt::format("cannot {} {}", dequantises ? "dequantise" : "cast, cut or run", input.label()),
                {.cause = fmt::format("{} is quantised, and no config says how", packed),
                 .works = fmt::format("a {} with the `{}` that it was written with", config_name, quantisation_key)});
  }
  return config;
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
  Input base = open_base(own, adapter);
  if (!context.settings.has("base"))
    context.work.note(fmt::format("the adapter's base model is {}", base.path().string()));
  require_revision(own, settings["base"], base, adapter);
  base.fit_to(adapter);
  Model model = describe_own(base, recipe);
  change(model, own, base, &adapter, recipe);
  if (recipe.joining == Joining::fold) return model;
  for_each_node<Parameter>(*model.root, [&](const Parameter& parameter) {
    if (!model.added.contains(parameter.name)) model.borrowed.insert(parameter.name);
  });
  return model;
}

Model model_by(const Context& context, const Input& input, Recipe recipe) {
  input.require_parted();
  if (input.is_adapter()) return adapter_model(context, input, recipe);
  if (input.holds_adapter()) recipe.joining = Joining::fold;
  Model model = describe_own(input, recipe);
  change(model, context, input, input.adapter(), recipe);
  return model;
}

bool was_split_by_loaded_family(const Registry& registry, const Checkpoint& checkpoint) {
  return checkpoint.plan && contains(registry.all_names<Family>(), checkpoint.plan->family);
}

}  // namespace

void Input::note_unknown_type() const {
  try {
    if (!context_.settings.has("family") && family().empty() && !is_adapter() && !is_live() &&
        !model_type_of(context_.registry, config()).is_null())
      context_.work.note(advice_for(context_, *this));
  } catch (const Error&) {
    // A config that cannot be read is reported by whatever needs it.
    return;
  }
}

std::string Input::family() const {
  const auto& stored = checkpoint().plan;
  const bool is_open = !context_.settings.has("family") && !is_adapter();
  const bool needs_config = is_open && !was_split_by_loaded_family(context_.registry, checkpoint());
  std::string name = family_for(needs_config ? config() : state_.config);
  if (needs_config && stored && !stored->family.empty() && !name.empty() &&
      !stored->family.starts_with(shipped_prefix)) {
    context_.work.note(fmt::format("{} was split by the family `{}`, which is not loaded, so `{}` describes it", label_,
                                   stored->family, name));
  }
  return name;
}

std::string Input::family_for(const Data& config) const {
  const Registry& registry = context_.registry;
  if (const Data& chosen = context_.settings["family"]; !chosen.is_null()) {
    if (chosen.as_text() == no_family) return {};
    registry.get<Family>(chosen.as_text(), chosen.origin());
    return chosen.as_text();
  }
  if (is_adapter() || is_live()) return {};
  const auto& stored = checkpoint().plan;
  const Data type = model_type_of(registry, language_config(registry, config));
  const std::vector<std::string> names =
      type.is_text() ? families_for(registry, type.as_text()) : std::vector<std::string>{};
  if (was_split_by_loaded_family(registry, checkpoint())) {
    // A user's family for the model type wins over the shipped one here too, as it would for the whole model.
    const bool was_usual = names.size() == 1 && !stored->family.starts_with(shipped_prefix) &&
                           registry.is_shipped<Family>(stored->family) &&
                           contains(registry.get<Family>(stored->family).model_types(), type.as_text());
    if (!was_usual) return stored->family;
  }
  if (names.size() > 1) {
    throw Error(fmt::format("the families {} all claim the model type `{}`", join(names), type.as_text()),
                {.works = "choose one with --family"});
  }
  return names.empty() ? "" : names.front();
}

std::string Input::likely_family(const Data& config) const {
  try {
    return family_for(config);
  } catch (const Error&) {
    return {};
  }
}

Model Input::described_by(const std::string& family) const {
  std::optional<Abridged> found = family.empty() ? std::nullopt : abridged_model(*this, family, {});
  return found ? std::move(found->model) : model(family, {});
}

Model Input::model(const std::string& family, const std::vector<Rule>& rules,
                   const std::vector<AlikeStack>& stacks) const {
  const Data& output = context_.settings["output"];
  const bool may_cast = output.has("dtype") || context_.settings.has("mutator");
  // Whole tensors can be moved about in ignorance of how they are packed.
  const bool needs_config = !family.empty() || !rules.empty() || may_cast || output.flag("dequantise") ||
                            holds_adapter() || context_.settings.has("adapter") || is_repacked();
  if (!family.empty()) context_.ask<AdapterFormat>().require_loadable(*this);
  if (!family.empty() && config().is_null())
    throw Error(fmt::format("{} has no {}", label_, config_name),
                {.cause = fmt::format("the family `{}` takes its sizes from it", family)});
  if (family.empty() && checkpoint().tensors.empty() && state_.tensors.empty())
    throw Error(fmt::format("{} has no weights, and {}", label_, advice_for(context_, *this)));
  StoredParameters stored = stacks.empty() ? parameters_of(state_) : parameters_of(abridged(state_, stacks));
  const Data settings = needs_config ? decoding_config(context_, *this, state_, stored) : Data();
  for (const std::string& name : may_cast ? precise_tensors() : std::set<std::string>()) {
    if (stored.contains(name)) stored[name]->keeps_precision = true;
  }
  require_packed_alike(context_.registry, settings, stacks, context_.work);
  return describe(context_.registry, std::move(stored), settings, family, rules, sizes_of(stacks));
}

Model Input::prepared(Joining joining) const {
  const Choices choices = read_choices(context_.registry, context_.settings);
  return model_by(context_, *this, {.rules = choices.rules, .joining = joining});
}

Model Input::model() const {
  try {
    return prepared(is_adapter() ? Joining::carry : Joining::fold);
  } catch (const NoBase&) {
    if (!checkpoint().plan || context_.settings.has("base")) throw;
  }
  context_.work.note(
      "the adapter's base model is not found, so its tensors are cut as they were; --base MODEL names it");
  Model alone = model({}, {});
  run_job_mutators(alone, context_);
  return alone;
}

Model Input::uncut(const std::string& usual_family, bool with_mutators, Joining joining) const {
  return model_by(context_, *this, {usual_family, {}, joining, with_mutators, true});
}

Model Input::whole() const {
  const Data& settings = context_.settings;
  // Only a family knows which way round a layer keeps its matrix.
  const bool needs_family = adapter() != nullptr || settings["output"].flag("dequantise");
  Model result = model(needs_family ? family() : "", {});
  change(result, context_, *this, adapter(), {.rules = {}, .joining = Joining::fold});
  return result;
}

Model Input::plain(bool is_exact) const {
  return model_by(context_, *this, {.rules = {}, .joining = Joining::fold, .is_exact = is_exact, .is_plain = true});
}

Model Input::decoded(const StateDict& state, const std::vector<Rule>& rules) const {
  StoredParameters stored = parameters_of(state);
  const Data settings = decoding_config(context_, *this, state, stored);
  return describe(context_.registry, std::move(stored), settings, family_for(state.config), rules);
}

Plan Input::plan(const Model& model, const std::vector<FirstMember>& firsts) const {
  Data settings = context_.settings;
  if (settings["pipeline"].has("plan")) settings = context_.ask<StagePlanReader>().apply(context_.registry, settings);
  const Mesh mesh = read_mesh(settings);
  Choices choices = read_choices(context_.registry, settings);
  // The rules are for the modules of an adapter's base, and this one has gone without it.
  if (is_adapter() && model.added.empty()) choices.rules.clear();
  if (checkpoint().plan && choices.rules.empty()) choices.given = cuts_to_keep(model, *checkpoint().plan, mesh);
  return plan_abridged(context_.registry, model, firsts, mesh, choices);
}

Plan Input::plan_of(const Model& model) const {
  const Data& settings = context_.settings;
  const auto& stored = checkpoint().plan;
  const auto is_given = [&](const char* key) { return settings.has(key); };
  if (!stored || std::ranges::any_of(std::array{"pipeline", "patterns", "rule", "strategy"}, is_given) ||
      !std::ranges::all_of(settings["mesh"].as_table(), cuts_no_weights, &Data::Entry::first)) {
    return plan(model);
  }
  return adopt_plan(context_.registry, model, *stored, read_mesh(settings));
}

}  // namespace shardwright
