#include <fmt/format.h>

#include <map>
#include <shardwright/error.hpp>
#include <shardwright/registry.hpp>
#include <utility>

#include "base/text.hpp"
#include "sharding/mode_clash.hpp"

namespace shardwright {
namespace {

constexpr const char* mode_category = "mode";

}  // namespace

struct Registry::State {
  using Key = std::pair<std::string, std::string>;

  std::map<Key, std::unique_ptr<Extension>> extensions;
  std::map<std::string, Patterns> patterns;
  std::map<Key, std::string> owners;
  std::vector<Claim> claims;
  std::string owner = "the embedding program";

  void claim(const Key& key) {
    if (owners.emplace(key, owner).second) claims.push_back({key.first, key.second, owner});
  }

  void claim_new_modes() {
    for (const auto& [kind, table] : patterns) {
      for (const std::string& pattern : table.patterns()) {
        for (const std::string& mode : table.modes(pattern)) claim({mode_category, mode_claim(kind, pattern, mode)});
      }
    }
  }

  Error clash(const Key& key) const {
    return Error(fmt::format("two plugins claim the {} `{}`", key.first, key.second),
                 {.cause = fmt::format("{} registered it, and so does {}", owners.at(key), owner),
                  .works = "load only one of them, or rename one's"});
  }
};

Registry::Registry() : state_(std::make_unique<State>()) {}
Registry::~Registry() = default;

void Registry::insert(std::string_view category, const std::string& name, std::unique_ptr<Extension> extension) {
  const State::Key key{category, name};
  if (name.empty()) throw Error(fmt::format("a {} needs a name", category));
  if (state_->extensions.contains(key)) throw state_->clash(key);
  state_->extensions[key] = std::move(extension);
  state_->claim(key);
  if (category == Layer::category) state_->patterns.emplace(name, Patterns(name, {}));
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

void Registry::run_entry(const std::string& owner, const std::function<void(Registry&)>& entry) {
  state_->claim_new_modes();
  const std::string outer = std::exchange(state_->owner, owner);
  const auto leave = [&] {
    state_->claim_new_modes();
    state_->owner = outer;
  };
  try {
    entry(*this);
  } catch (const ModeClash& clash) {
    state_->claim_new_modes();
    const std::string message = state_->clash({mode_category, clash.claim}).what();
    leave();
    throw Error(message);
  } catch (...) {
    leave();
    throw;
  }
  leave();
}

std::string Registry::owner(std::string_view category, const std::string& name) const {
  lookup(category, name, "");
  return state_->owners.at({std::string(category), name});
}

const std::vector<Registry::Claim>& Registry::claims() const { return state_->claims; }

}  // namespace shardwright
