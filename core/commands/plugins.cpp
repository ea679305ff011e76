// plugins: what is loaded, from where, and what each registers.
#include <fmt/format.h>

#include <map>
#include <shardwright/text.hpp>

#include "commands/commands.hpp"
#include "registry/ledger.hpp"

namespace shardwright {
namespace {

Data layer_data(const Registry& registry, const std::string& kind) {
  const Patterns& table = registry.patterns(kind);
  Data patterns;
  for (const std::string& pattern : table.patterns()) {
    Data modes;
    for (const std::string& mode : table.modes(pattern)) {
      Data& placements = modes.set(mode, Data::Table{});
      for (const auto& [name, placement] : table.placements(pattern, mode)) {
        Data cuts = Data::Table{};
        for (const auto& cut : placement.cuts) cuts.set(cut.dim, cut.axes);
        placements.set(name, placement.child_mode.empty() ? cuts : Data(placement.child_mode));
      }
    }
    patterns.set(pattern, {{"default", table.default_mode(pattern)}, {"modes", std::move(modes)}});
  }
  return {{"parameters", table.parameters()},
          {"attributes", registry.get<Layer>(kind).attributes()},
          {"patterns", std::move(patterns)}};
}

/// A mode's claim is "kind/pattern/mode". Each pattern gets a line.
std::vector<std::vector<std::string>> mode_rows(const Registry& registry, const std::vector<std::string>& claims) {
  std::map<std::string, std::vector<std::string>> modes;
  for (const std::string& claim : claims) {
    const std::vector<std::string> parts = split(claim, '/');
    const bool is_default = parts.size() == 3 && registry.patterns(parts[0]).default_mode(parts[1]) == parts[2];
    modes[parts[0] + " " + parts[1]].push_back(parts.back() + (is_default ? " (default)" : ""));
  }
  std::vector<std::vector<std::string>> rows;
  rows.reserve(modes.size());
  for (const auto& [pattern, names] : modes) rows.push_back({"mode", fmt::format("{}: {}", pattern, join(names))});
  return rows;
}

}  // namespace

Result plugins_command(const Context& context) {
  if (context.settings["plugins"].flag("test")) return test_plugins(context);
  const Registry& registry = context.registry;
  Data plugins;
  std::string text;
  for (const Ledger::Plugin& plugin : Ledger::of(registry).plugins) {
    std::map<std::string, std::vector<std::string>> by_category;
    for (const Ledger::Claim& claim : Ledger::of(registry).claims()) {
      if (claim.owner == plugin.path.native()) by_category[claim.category].push_back(claim.name);
    }
    std::vector<std::vector<std::string>> rows;
    if (!plugin.skipped.empty()) rows.push_back({"skipped", plugin.skipped});
    for (const auto& [category, names] : by_category) {
      for (auto& row : category == "mode" ? mode_rows(registry, names) : decltype(rows){{category, join(names)}})
        rows.push_back(std::move(row));
    }
    text += fmt::format("{}  {}\n{}", plugin.name, plugin.path.string(), aligned(rows, "  "));
    plugins.push({{"name", plugin.name},
                  {"path", plugin.path.string()},
                  {"skipped", plugin.skipped.empty() ? Data() : Data(plugin.skipped)},
                  {"registers", Data::Table(by_category.begin(), by_category.end())}});
  }
  Data layers = Data::Table{};
  for (const std::string& kind : registry.names<Layer>()) layers.set(kind, layer_data(registry, kind));
  const Ledger& ledger = Ledger::of(registry);
  return {.data = {{"plugins", std::move(plugins)},
                   {"layers", std::move(layers)},
                   {"commands", ledger.names("command")},
                   {"strategies", ledger.names("strategy")},
                   {"exporters", ledger.names("exporter")}},
          .text = std::move(text)};
}

}  // namespace shardwright
