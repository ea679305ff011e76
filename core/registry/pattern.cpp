#include <fmt/format.h>

#include <set>
#include <shardwright/error.hpp>
#include <shardwright/pattern.hpp>
#include <shardwright/text.hpp>

#include "registry/mode_clash.hpp"

namespace shardwright {
namespace {

template <class Map>
std::vector<std::string> keys_of(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

/// What is wrong with a mode's placements; empty if nothing is.
std::vector<std::string> faults_of(const Placements& placements, const std::vector<std::string>& parameters) {
  std::vector<std::string> faults;
  for (const std::string& name : parameters) {
    if (!placements.contains(name)) faults.push_back(fmt::format("it omits the parameter `{}`", name));
  }
  for (const auto& [name, placement] : placements) {
    if (!contains(parameters, name)) faults.push_back(fmt::format("it names the unknown parameter `{}`", name));
    std::set<std::string> used;
    for (const auto& cut : placement.cuts) {
      for (const std::string& axis : cut.axes) {
        if (!used.insert(axis).second) faults.push_back(fmt::format("it cuts `{}` twice over axis {}", name, axis));
      }
    }
  }
  return faults;
}

}  // namespace

struct Patterns::State {
  struct Modes {
    std::map<std::string, Placements> by_name;
    std::string preferred;
    std::vector<std::string> batch_axes;
    std::set<std::string> yielding;
  };

  Modes& open(const std::string& pattern) {
    const auto [entry, is_new] = patterns.try_emplace(pattern);
    if (is_new) {
      Placements& all_whole = entry->second.by_name[replicate];
      for (const std::string& name : parameters) all_whole[name] = in_mode(replicate);
      entry->second.preferred = replicate;
    }
    return entry->second;
  }

  const Modes& get(const std::string& pattern) const {
    if (patterns.contains(pattern)) return patterns.at(pattern);
    throw Error(fmt::format("layer `{}` has no pattern `{}`", kind, pattern),
                {.works = suggest(pattern, keys_of(patterns))});
  }

  std::string kind;
  std::vector<std::string> parameters;
  /// Those that a mode may omit.
  std::vector<std::string> optional{};
  std::map<std::string, Modes> patterns{};
};

Patterns::Patterns(std::string kind, std::vector<std::string> parameters)
    : state_(std::make_unique<State>(State{std::move(kind), std::move(parameters)})) {
  for (std::string& name : state_->parameters) {
    if (!name.ends_with('?')) continue;
    name.pop_back();
    state_->optional.push_back(name);
  }
  state_->open(default_pattern);
}

Patterns::~Patterns() = default;

const std::vector<std::string>& Patterns::parameters() const { return state_->parameters; }

Patterns& Patterns::pattern(const std::string& pattern, const std::string& mode, Placements placements) {
  for (const std::string& name : state_->optional) placements.try_emplace(name, replicated());
  if (const auto faults = faults_of(placements, state_->parameters); !faults.empty()) {
    throw Error(fmt::format("cannot register mode `{}` of pattern `{}` for layer `{}`", mode, pattern, state_->kind),
                {.cause = join(faults, "; "), .works = "one placement for each of: " + join(state_->parameters)});
  }
  State::Modes& modes = state_->open(pattern);
  if (modes.by_name.contains(mode) && modes.yielding.erase(mode) == 0)
    throw ModeClash(mode_claim(state_->kind, pattern, mode));
  if (modes.by_name.size() == 1) modes.preferred = mode;
  modes.by_name[mode] = std::move(placements);
  return *this;
}

Patterns& Patterns::default_mode(const std::string& pattern, const std::string& mode) {
  placements(pattern, mode);
  state_->open(pattern).preferred = mode;
  return *this;
}

Patterns& Patterns::batch_axes(const std::string& pattern, std::vector<std::string> axes) {
  state_->get(pattern);
  state_->open(pattern).batch_axes = std::move(axes);
  return *this;
}

void Patterns::yield(const std::string& pattern, const std::string& mode) {
  state_->open(pattern).yielding.insert(mode);
}

bool Patterns::yields(const std::string& pattern, const std::string& mode) const {
  return state_->get(pattern).yielding.contains(mode);
}

std::vector<std::string> Patterns::patterns() const { return keys_of(state_->patterns); }
bool Patterns::has(const std::string& pattern) const { return state_->patterns.contains(pattern); }

bool Patterns::has(const std::string& pattern, const std::string& mode) const {
  return has(pattern) && state_->get(pattern).by_name.contains(mode);
}

std::vector<std::string> Patterns::modes(const std::string& pattern) const {
  return keys_of(state_->get(pattern).by_name);
}
const std::string& Patterns::default_mode(const std::string& pattern) const { return state_->get(pattern).preferred; }

const Placements& Patterns::placements(const std::string& pattern, const std::string& mode) const {
  if (state_->get(pattern).by_name.contains(mode)) return state_->get(pattern).by_name.at(mode);
  throw Error(fmt::format("layer `{}` has no mode `{}` in pattern `{}`", state_->kind, mode, pattern),
              {.works = suggest(mode, modes(pattern))});
}

std::vector<std::string> Patterns::axes(const std::string& pattern) const {
  std::set<std::string> used(state_->get(pattern).batch_axes.begin(), state_->get(pattern).batch_axes.end());
  for (const auto& mode : state_->get(pattern).by_name) {
    for (const auto& entry : mode.second) {
      for (const auto& cut : entry.second.cuts) used.insert(cut.axes.begin(), cut.axes.end());
    }
  }
  return {used.begin(), used.end()};
}

}  // namespace shardwright
