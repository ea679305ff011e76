// What a job says about how to cut: its [patterns] table and its [[rule]] entries.
#pragma once

#include <map>
#include <optional>
#include <shardwright/module.hpp>
#include <shardwright/registry.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct Choice {
  std::string pattern = Patterns::default_pattern;
  /// Empty for the pattern's default.
  std::string mode{};
  /// Empty for the axes that the pattern names.
  std::vector<std::string> axes{};
  /// The sizes, as ratios, of the fused parts of the dim that is cut; empty to leave that to the layer.
  std::vector<std::int64_t> stride{};
  /// The size of a head, or of whatever else must stay on one rank; 0 if there is none.
  std::int64_t unit = 0;
  std::string where{};
};

struct Rule {
  std::string match;
  /// Narrows the match to modules of this kind, and gives the kind to those that nothing describes.
  std::string kind;
  Choice choice;
  /// For the modules that it describes.
  Data attributes;
};

struct Choices {
  std::map<std::string, Choice> by_kind;
  std::vector<Rule> rules;
};

Choices read_choices(const Data& settings, const Registry& registry);

/// Throws for a rule that fits no module in the tree, with the nearest path that would.
[[noreturn]] void refuse_idle_rule(const Rule& rule, const Module& root);

}  // namespace shardwright
