#include "model/facts.hpp"

#include <algorithm>

#include "model/steps.hpp"

namespace shardwright {

const InputRule* FamilyFacts::input(std::string_view name) const {
  const auto found = std::ranges::find_if(inputs, [&](const InputRule& rule) { return rule.input.name == name; });
  return found == inputs.end() ? nullptr : &*found;
}

bool FamilyFacts::is_in_tower(std::string_view path) const {
  return std::ranges::any_of(towers, [&](const std::string& tower) {
    return path.starts_with(tower) && (path.size() == tower.size() || path[tower.size()] == '.');
  });
}

const FamilyFacts& facts_of(const Module& root) {
  static const FamilyFacts none;
  return root.steps && root.steps->facts ? *root.steps->facts : none;
}

}  // namespace shardwright
