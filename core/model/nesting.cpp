#include "model/nesting.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

#include "model/composition.hpp"
#include "model/family.hpp"
#include "model/prefix.hpp"
#include "model/reading.hpp"

namespace shardwright {
namespace {

/// Why the module `role` cannot be built from the family that its entry names. Empty if it can.
std::string obstacle_to(const std::string& role, const Data& entry, Variables& variables, const Assembler& assembler) {
  const NestedFamily nested = nested_family(assembler.registry(), entry, variables);
  if (nested.description.is_null()) return fmt::format("no family describes its {}", role);
  const auto unsupported = Variables(nested.description, nested.config).holding(nested.description["unsupported"]);
  if (!unsupported.empty())
    return fmt::format("the config of its {} asks for {}, which is not implemented", role, join(unsupported));
  const auto is_stored = [&](const std::string& path) { return assembler.stores(path); };
  const std::string path = entry.has("path") ? first_stored(entry["path"], is_stored) : role;
  const std::vector<std::string> first = Composition(nested.description.at("model")).first_paths();
  const Prefix prefix(nested.description.text("prefix"), first, assembler, path);
  const auto is_there = [&](const std::string& own) { return is_stored(join_path(path, prefix.locate(own))); };
  if (assembler.has_weights() && std::ranges::none_of(first, is_there))
    return fmt::format("the checkpoint does not hold the {} that its config describes", role);
  return {};
}

/// With the conventions' `nested.head` in place of the steps that follow the body, if its `when` holds. A family that
/// has no such body or no such modules stays as it is.
Data with_outer_head(Data description, const Data& config) {
  const Data head = description["nested"]["head"];
  if (head.is_null() || !config.has(nested_key)) return description;
  Data changed = overlaid(description, {{"config", head["config"].as_table()}});
  if (!Variables(changed, config).holds(head.at("when"))) return description;
  for (const auto& [role, entry] : head["modules"].as_table()) {
    if (!description["model"]["modules"].has(role)) return description;
  }
  Data::List steps = description["model"]["steps"].as_list();
  const std::string body = head.at("follows").as_text();
  while (!steps.empty() && !contains(parse_step(steps.back()).results, body)) steps.pop_back();
  if (steps.empty()) return description;
  for (const Data& step : head.at("steps").as_list()) steps.push_back(step);
  Data model = overlaid(description["model"], {{"modules", head["modules"].as_table()}});
  model.set("steps", std::move(steps));
  changed.set("model", std::move(model));
  return changed;
}

}  // namespace

NestedFamily nested_family(const Registry& registry, const Data& entry, Variables& variables) {
  const Data name = variables.compute(entry["family"]);
  Data config = variables.compute(entry.at("config"));
  if (name.is_null() || config.is_null()) return {};
  config.as_table();
  const std::string meant =
      entry.flag(shipped_steps_key) ? registry.shipped_name<Family>(name.as_text()) : name.as_text();
  return {registry.get<Family>(meant, name.origin()).resolved(registry), std::move(config)};
}

Data wrapped(Data description, const Data& config, const Assembler& assembler) {
  description = with_outer_head(std::move(description), config);
  const Registry& registry = assembler.registry();
  const Data type = model_type_of(registry, config[nested_key]);
  const Family* wrapper = type.is_text() ? wrapper_for(registry, type.as_text()) : nullptr;
  if (wrapper == nullptr) return description;
  Data whole = wrapper->laid_over(description, registry);
  const Data& model = whole["model"];

  std::string obstacle;
  for (const auto& [role, replacement] : model["instead"].as_table()) {
    if (!model["modules"].has(role)) obstacle = fmt::format("the language model's family has no module `{}`", role);
  }
  Variables variables(whole, config);
  std::vector<std::string> added;
  for (const char* table : {"modules", "parameters"}) {
    for (const auto& [role, entry] : model[table].as_table()) {
      if (description["model"][table].has(role)) continue;
      added.push_back(role);
      if (obstacle.empty() && entry.has("family")) obstacle = obstacle_to(role, entry, variables, assembler);
    }
  }
  if (obstacle.empty()) {
    whole.set(outer_roles_key, added);
    return whole;
  }
  description.set(unwrapped_key, obstacle);
  return description;
}

std::vector<std::string> undescribed_towers(const Data& names, const Module& root, const Assembler& assembler) {
  const std::vector<std::string> patterns = names.as_texts();
  std::set<std::string> towers;
  for (const auto& entry : assembler.unclaimed()) {
    std::string path;
    for (const std::string& word : split(entry.first, '.')) {
      if (is_digits(word)) break;
      path = join_path(path, word);
      if (towers.contains(path)) break;
      if (!ends_like_any(patterns, word) || root.find(path)) continue;
      towers.insert(path);
      break;
    }
  }
  return {towers.begin(), towers.end()};
}

}  // namespace shardwright
