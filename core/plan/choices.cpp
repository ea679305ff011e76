#include "plan/choices.hpp"

#include <fmt/format.h>

#include <numeric>
#include <set>
#include <shardwright/checked.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/strategy.hpp>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

#include "model/tree.hpp"
#include "registry/blame.hpp"
#include "sharding/axes.hpp"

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
  if (!entry.has("kind")) keys.emplace_back("dim");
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

Rule read_dim_rule(const Data& entry) {
  for (const char* key : {"mode", "pattern"}) {
    if (entry.has(key))
      throw Error(fmt::format("a rule has both `dim` and `{}`", key),
                  {.where = entry[key].origin(), .works = "`dim` to cut tensors, or a mode to cut layers"});
  }
  entry.allow_only({"match", "dim", "axes", "stride", "unit"});
  const Data& dim = entry["dim"];
  if (dim == Data("")) throw Error("the dim is empty", {.where = dim.origin(), .works = "its number, or its name"});
  Rule rule{.match = entry.at("match").as_text(),
            .choice = read_choice(entry),
            .dim = dim.is_text() ? dim.as_text() : std::to_string(dim.as_count(0))};
  rule.choice.where = dim.origin();
  return rule;
}

void read_strategy(const Data& table, const Registry& registry, Choices& choices) {
  choices.strategy = table.text("name", choices.strategy);
  registry.get<Strategy>(choices.strategy, table["name"].origin());
  std::vector<std::string> keys =
      call_plugin<Strategy>(registry, choices.strategy, [](const Strategy& strategy) { return strategy.options(); });
  keys.emplace_back("name");
  table.allow_only(keys);
  choices.strategy_options = without(table, {"name"});
}

Stages read_stages(const Data& settings) {
  const Data& counts = settings["pipeline"]["layers"];
  Stages stages{.vpp = settings["mesh"].integer("vpp", 1),
                .places = settings["pipeline"]["places"].as_ints(),
                .where = counts.origin()};
  if (!counts.is_null()) stages.counts.emplace();
  for (const Data& size : counts.as_list()) stages.counts->push_back(size.as_count(0));
  return stages;
}

}  // namespace

Choices read_choices(const Registry& registry, const Data& settings) {
  Choices choices;
  for (const auto& [kind, entry] : settings["patterns"].as_table()) {
    registry.get<Layer>(kind, entry.origin());
    if (!entry.is_text()) entry.allow_only({"pattern", "mode", "axes"});
    require_offered(registry.patterns(kind), choices.patterns[kind] = read_choice(entry));
  }
  for (const Data& entry : settings["rule"].as_list())
    choices.rules.push_back(entry.has("dim") && !entry.has("kind") ? read_dim_rule(entry) : read_rule(entry, registry));
  if (settings.has("strategy")) read_strategy(settings["strategy"], registry, choices);
  choices.stages = read_stages(settings);
  for (const auto& [axis, size] : settings["mesh"].as_table()) choices.axis_origins[axis] = size.origin();
  return choices;
}

Mesh read_mesh(const Data& settings) { return mesh_from(without(settings["mesh"], {"vpp"})); }

Grain grain_for(const Dim& dim, const Choice& choice, const std::string& tensor) {
  if (choice.stride.empty() && choice.unit == 0) return dim.grain;
  Shape shares = choice.stride;
  Shape own_shares;
  for (const Part& part : dim.grain.parts) own_shares.push_back(part.share);
  if (shares.empty()) shares = own_shares;
  const std::int64_t common =
      std::reduce(shares.begin(), shares.end(), std::int64_t{0}, std::gcd<std::int64_t, std::int64_t>);
  for (std::int64_t& share : shares) share /= common;
  // Repeating the family's own stride must not forget where the heads are.
  if (shares == own_shares && choice.unit == 0) return dim.grain;

  const auto refuse = [&](const std::string& cause) {
    return Error(fmt::format("cannot cut {}", tensor), {.where = choice.where, .cause = cause});
  };
  const std::int64_t total = std::accumulate(shares.begin(), shares.end(), std::int64_t{0}, checked_add);
  if (dim.size % total != 0) {
    throw refuse(fmt::format("its {} rows or columns do not form parts of the stride {}: {} is no multiple of {}",
                             dim.size, bracketed(shares), dim.size, total));
  }
  Grain grain{.parts = {}};
  for (const std::int64_t share : shares) {
    const std::int64_t size = dim.size / total * share;
    if (choice.unit > 0 && size % choice.unit != 0)
      throw refuse(fmt::format("a part of {} does not form whole units of {}", size, choice.unit));
    grain.parts.push_back({share, choice.unit > 0 ? size / choice.unit : 0});
  }
  // Parts with fewer units follow the one with most, as KV heads follow query heads.
  const std::int64_t most = std::ranges::max(grain.parts, {}, &Part::units).units;
  for (Part& part : grain.parts) part.leaders = part.units < most ? most : 0;
  return grain;
}

void require_cutting_axes(const std::vector<std::string>& axes, const Mesh& mesh, const std::string& where) {
  for (const std::string& axis : axes) {
    if (axis == "pp" || axis == "fsdp" || cuts_no_weights(axis)) {
      throw Error(
          fmt::format("a pattern cannot cut over {}", axis),
          {.where = where, .cause = "that axis has a job of its own", .works = "tp, ep, or an axis with a new name"});
    }
    if (!mesh.has(axis) && !contains(standard_axes, axis)) {
      throw Error(fmt::format("the mesh has no axis `{}`", axis),
                  {.where = where, .works = fmt::format("add `{} = 2` under [mesh], or name other `axes`", axis)});
    }
  }
}

void require_sound(const Choice& choice, const std::string& path, const std::string& where) {
  const auto refuse = [&](const char* cause) { throw Error("cannot cut " + path, {.where = where, .cause = cause}); };
  if (std::set(choice.axes.begin(), choice.axes.end()).size() != choice.axes.size()) refuse("an axis is named twice");
  const auto is_share = [](std::int64_t share) { return share > 0; };
  if (std::ssize(choice.stride) > max_parts || !std::ranges::all_of(choice.stride, is_share))
    refuse("the stride has a share below 1, or too many");
  if (choice.unit < 0) refuse("the unit is negative");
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
      cause = fmt::format("{} is a tensor, and a rule with no `dim` matches the module that holds it", path);
      close = without_numbers(path.substr(0, path.rfind('.')));
    }
    if (module == nullptr && (rule.dim.empty() || node_as<Parameter>(*node) == nullptr)) return true;
    if (matches && cause.empty()) {
      cause = rule.kind.empty() || module->kind.empty()
                  ? fmt::format("{} holds no tensors that such a rule can cut", path)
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
