#include "plan/choices.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/error.hpp>

#include "base/text.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t max_parts = 65536;

std::vector<std::int64_t> read_stride(const Data& stride) {
  if (stride.is_null()) return {};
  const std::int64_t parts = stride.is_list() ? std::ssize(stride.as_list()) : stride.as_count();
  if (parts < 1 || parts > max_parts)
    throw Error(fmt::format("a stride has from 1 to {} parts", max_parts), {.where = stride.origin()});
  std::vector<std::int64_t> shares(static_cast<std::size_t>(parts), 1);
  for (std::size_t i = 0; stride.is_list() && i < shares.size(); ++i) shares[i] = stride.as_list()[i].as_count();
  return shares;
}

Choice read_choice(const Data& entry) {
  if (const Data& mode = entry.is_text() ? entry : entry["mode"]; mode == Data("")) {
    throw Error("the mode is empty",
                {.where = mode.origin(), .works = "a mode's name; or leave the key out, for the default"});
  }
  if (entry.is_text()) return {.mode = entry.as_text(), .where = entry.origin()};
  const Data& axes = entry["axes"];
  Choice choice{.pattern = entry.text("pattern", Patterns::default_pattern),
                .mode = entry.text("mode"),
                .axes = axes.is_text() ? std::vector{axes.as_text()} : axes.as_texts(),
                .stride = read_stride(entry["stride"]),
                .unit = entry.has("unit") ? entry["unit"].as_count() : 0,
                .where = entry.has("mode") ? entry["mode"].origin() : entry.origin()};
  if (std::set(choice.axes.begin(), choice.axes.end()).size() != choice.axes.size())
    throw Error("an axis is named twice", {.where = axes.origin()});
  return choice;
}

void require_offered(const Patterns& table, const Choice& choice) {
  try {
    table.placements(choice.pattern, choice.mode.empty() ? Patterns::replicate : choice.mode);
  } catch (const Error& problem) {
    throw Error(problem.what(), {.where = choice.where});
  }
}

Rule read_rule(const Data& entry, const Registry& registry) {
  const std::vector<std::string> own_keys{"match", "kind", "pattern", "mode", "axes", "stride", "unit"};
  std::vector<std::string> keys = own_keys;
  if (entry.has("kind")) {
    for (std::string& key : registry.get<Layer>(entry.text("kind"), entry["kind"].origin()).attributes())
      keys.push_back(std::move(key));
    keys.emplace_back("names");
  }
  entry.allow_only(keys);
  Rule rule{entry.at("match").as_text(), entry.text("kind"), read_choice(entry), {}};
  for (const auto& [key, value] : entry.as_table()) {
    if (!contains(own_keys, key)) rule.attributes.set(key, value);
  }
  if (!rule.kind.empty()) require_offered(registry.patterns(rule.kind), rule.choice);
  return rule;
}

}  // namespace

Choices read_choices(const Data& settings, const Registry& registry) {
  Choices choices;
  for (const auto& [kind, entry] : settings["patterns"].as_table()) {
    registry.get<Layer>(kind, entry.origin());
    if (!entry.is_text()) entry.allow_only({"pattern", "mode", "axes"});
    require_offered(registry.patterns(kind), choices.by_kind[kind] = read_choice(entry));
  }
  for (const Data& entry : settings["rule"].as_list()) choices.rules.push_back(read_rule(entry, registry));
  return choices;
}

void refuse_idle_rule(const Rule& rule, const Module& root) {
  std::vector<std::string> paths;
  std::set<std::string> seen;
  std::string cause;
  std::string close;
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    const auto* module = dynamic_cast<const Module*>(node.get());
    const bool matches = path_matches(rule.match, path);
    if (matches && cause.empty() && dynamic_cast<const Parameter*>(node.get()) != nullptr) {
      cause = fmt::format("{} is a tensor, and a rule matches the module that holds it", path);
      close = without_numbers(path.substr(0, path.rfind('.')));
    }
    if (module == nullptr) return true;
    if (matches && cause.empty()) {
      cause = module->kind.empty() ? fmt::format("{} holds no tensors that such a rule can cut", path)
                                   : fmt::format("{} is of kind `{}`, not `{}`", path, module->kind, rule.kind);
    }
    std::string form = without_numbers(path);
    // A prefix too many, or too few.
    if (form.ends_with("." + rule.match) || (rule.match.ends_with("." + form) && contains(form, '.'))) close = form;
    if (seen.insert(form).second) paths.push_back(std::move(form));
    return true;
  });
  if (close.empty() && cause.empty()) close = nearest(rule.match, paths);
  throw Error(fmt::format("the rule for `{}` matches nothing", rule.match),
              {.where = rule.choice.where,
               .cause = cause,
               .works = close.empty() ? "one of " + some_of(paths, 16) : fmt::format("did you mean `{}`?", close)});
}

}  // namespace shardwright
