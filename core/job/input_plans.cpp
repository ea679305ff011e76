#include <fmt/format.h>

#include "base/text.hpp"
#include "formats/side_files.hpp"
#include "job/commands/balance.hpp"
#include "job/input.hpp"
#include "model/family.hpp"
#include "sharding/axes.hpp"

namespace shardwright {
namespace {

constexpr std::string_view no_family = "none";

/// Packed weights and their scales must be cut and cast together, and nothing here knows which go with which.
void refuse_quantised(const Data& config, std::string_view action) {
  if (!config.is_table() || !config.has("quantization_config")) return;
  throw Error(
      fmt::format("cannot {} quantised weights", action),
      {.where = config["quantization_config"].origin(),
       .cause = "their scales and zero points would not follow them",
       .works = "the unquantised model; or --family none with --pp or --fsdp, which need no knowledge of the packing"});
}

}  // namespace

std::string Input::family() const {
  const Registry& registry = context_.registry();
  if (const Data& chosen = context_.settings["family"]; !chosen.is_null()) {
    if (chosen.as_text() == no_family) return {};
    registry.get<Family>(chosen.as_text(), chosen.origin());
    return chosen.as_text();
  }
  const auto& stored = checkpoint().plan;
  if (stored && contains(registry.names<Family>(), stored->family)) return stored->family;
  const Data type = config()["model_type"];
  return type.is_text() ? family_for(registry, type.as_text()) : "";
}

Model Input::model(const std::string& family, const std::vector<Rule>& rules) const {
  StoredParameters stored;
  for (std::size_t t = 0; t < sources_.size(); ++t) {
    const StoredTensor& tensor = checkpoint().tensors[t];
    const auto parameter = stored[tensor.name] = std::make_shared<Parameter>();
    parameter->name = tensor.name;
    parameter->dtype = tensor.dtype;
    parameter->source = sources_[t];
    for (const std::int64_t size : tensor.shape) parameter->dims.push_back({size});
  }
  const Data settings = family.empty() ? Data() : config();
  if (!family.empty() && settings.is_null())
    throw Error(fmt::format("{} has no {}", label_, config_name),
                {.cause = fmt::format("the family `{}` takes its sizes from it", family)});
  if (family.empty() && stored.empty()) {
    throw Error(fmt::format("{} has no weights, and no family describes the model type {}", label_,
                            config()["model_type"].json()),
                {.works = "--family with one of " + join(context_.registry().names<Family>())});
  }
  refuse_quantised(settings, "cut");
  return describe(context_.registry(), std::move(stored), settings, family, rules);
}

PlannedModel Input::plan() const {
  const Data settings = with_stage_plan(context_.settings, context_.registry());
  const Choices choices = read_choices(settings, context_.registry());
  const auto& stored = checkpoint().plan;
  Model described = model(family(), choices.rules);
  if (described.family.empty() && !settings.has("family")) {
    if (const Data type = config()["model_type"]; !type.is_null())
      context_.work.note(fmt::format("no family describes the model type {}", type.json()));
  }
  if (settings["output"].has("dtype")) refuse_quantised(config(), "cast");
  run_mutators(described, context_.registry(), settings);
  return make_plan(described, context_.registry(), settings, choices, stored ? &*stored : nullptr);
}

PlannedModel Input::plan_or_stored() const {
  const Data& settings = context_.settings;
  const auto& stored = checkpoint().plan;
  const auto is_given = [&](const char* key) { return settings.has(key); };
  if (!stored || std::ranges::any_of(std::array{"pipeline", "patterns", "rule"}, is_given) ||
      !std::ranges::all_of(settings["mesh"].as_table(), cuts_no_weights, &Data::Entry::first)) {
    return plan();
  }
  Model described = model(family(), {});
  run_mutators(described, context_.registry(), settings);
  return adopt_plan(described, *stored, settings["mesh"]);
}

PlannedModel Input::plan_uncut(const std::string& usual_family, bool with_mutators) const {
  const std::string own = family();
  Model described = model(own.empty() ? usual_family : own, {});
  if (with_mutators) run_mutators(described, context_.registry(), context_.settings);
  return make_plan(described, context_.registry(), {}, {}, nullptr);
}

PlannedModel Input::plan_whole() const {
  Model plain = model({}, {});
  if (context_.settings["output"].has("dtype")) refuse_quantised(config(), "cast");
  run_mutators(plain, context_.registry(), context_.settings);
  return make_plan(plain, context_.registry(), {}, {}, nullptr);
}

}  // namespace shardwright
