#include <fmt/format.h>

#include <map>
#include <shardwright/error.hpp>
#include <shardwright/registry.hpp>
#include <shardwright/text.hpp>
#include <utility>

#include "registry/ledger.hpp"

namespace shardwright {
namespace {

template <class Map>
void rename(Map& map, const typename Map::key_type& from, typename Map::key_type to) {
  auto entry = map.extract(from);
  entry.key() = std::move(to);
  map.insert(std::move(entry));
}

}  // namespace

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
  if (name.starts_with(shipped_prefix)) throw Error(fmt::format("a name cannot start with `{}`", shipped_prefix));
  if (auto taken = state_->extensions.find({std::string(category), name}); taken != state_->extensions.end()) {
    state_->ledger.replace(category, name);
    rename(state_->extensions, taken->first, {std::string(category), shipped_prefix + name});
    if (category == Layer::category) rename(state_->patterns, name, shipped_prefix + name);
  }
  state_->extensions[{std::string(category), name}] = std::move(extension);
  state_->ledger.claim(category, name);
  if (category == Layer::category) open_patterns(name, {});
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): it is moved, through try_emplace.
Patterns& Registry::open_patterns(const std::string& kind, std::vector<std::string> parameters) {
  state_->patterns.erase(kind);
  return state_->patterns.try_emplace(kind, kind, std::move(parameters)).first->second;
}

const Extension& Registry::lookup(std::string_view category, const std::string& name, const std::string& where) const {
  const auto found = state_->extensions.find({std::string(category), state_->ledger.claimed_as(category, name)});
  if (found != state_->extensions.end()) return *found->second;
  const std::string others = suggest(name, names_in(category, false));
  throw Error(
      fmt::format("no loaded plugin has the {} `{}`", category, name),
      {.where = where,
       .works = others + (others.empty() ? "" : "; or ") + "load its plugin, with --plugin or under [plugins]"});
}

std::vector<std::string> Registry::names_in(std::string_view category, bool with_replaced) const {
  return state_->ledger.names(category, with_replaced);
}

bool Registry::is_shipped_in(std::string_view category, const std::string& name) const {
  return state_->ledger.is_shipped(category, name);
}

std::string Registry::shipped_name_in(std::string_view category, const std::string& name) const {
  return state_->ledger.is_replaced(category, name) ? shipped_prefix + name : name;
}

Patterns& Registry::patterns(const std::string& kind) {
  get<Layer>(kind);
  return state_->patterns.at(state_->ledger.claimed_as(Layer::category, kind));
}

const Patterns& Registry::patterns(const std::string& kind) const {
  get<Layer>(kind);
  return state_->patterns.at(state_->ledger.claimed_as(Layer::category, kind));
}

}  // namespace shardwright
