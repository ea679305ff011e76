#include <fmt/format.h>

#include <map>
#include <shardwright/error.hpp>
#include <shardwright/registry.hpp>
#include <utility>

#include "base/text.hpp"
#include "registry/ledger.hpp"

namespace shardwright {

struct Registry::State {
  std::map<std::pair<std::string, std::string>, std::unique_ptr<Extension>> extensions;
  std::map<std::string, Patterns> patterns;
  Ledger ledger;
};

Ledger& Ledger::of(Registry& registry) { return registry.state_->ledger; }
const Ledger& Ledger::of(const Registry& registry) { return registry.state_->ledger; }

Registry::Registry() : state_(std::make_unique<State>()) {}
Registry::~Registry() = default;

void Registry::insert(std::string_view category, const std::string& name, std::unique_ptr<Extension> extension) {
  if (name.empty()) throw Error(fmt::format("a {} needs a name", category));
  if (!state_->extensions.try_emplace({std::string(category), name}, std::move(extension)).second)
    throw state_->ledger.clash(category, name);
  state_->ledger.claim(category, name);
  if (category == Layer::category) open_patterns(name, {});
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): it is moved, through try_emplace.
Patterns& Registry::open_patterns(const std::string& kind, std::vector<std::string> parameters) {
  state_->patterns.erase(kind);
  return state_->patterns.try_emplace(kind, kind, std::move(parameters)).first->second;
}

const Extension& Registry::lookup(std::string_view category, const std::string& name, const std::string& where) const {
  const auto found = state_->extensions.find({std::string(category), name});
  if (found != state_->extensions.end()) return *found->second;
  const std::string others = suggest(name, names_in(category));
  throw Error(
      fmt::format("no loaded plugin has the {} `{}`", category, name),
      {.where = where,
       .works = others + (others.empty() ? "" : "; or ") + "load its plugin, with --plugin or under [plugins]"});
}

std::vector<std::string> Registry::names_in(std::string_view category) const {
  std::vector<std::string> names;
  for (const auto& entry : state_->extensions) {
    if (entry.first.first == category) names.push_back(entry.first.second);
  }
  return names;
}

Patterns& Registry::patterns(const std::string& kind) {
  get<Layer>(kind);
  return state_->patterns.at(kind);
}

const Patterns& Registry::patterns(const std::string& kind) const {
  get<Layer>(kind);
  return state_->patterns.at(kind);
}

}  // namespace shardwright
