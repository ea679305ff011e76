// The frameworks that a plan can be exported to. Each runs only some plans, and the search keeps to those.
#pragma once

#include <shardwright/data.hpp>

#include "pipeline/search/menus.hpp"
#include "pipeline/task_graph.hpp"

namespace shardwright::pipeline {

struct Export {
  /// Ready to paste or to save.
  std::string text;
  /// The same, for programs.
  Data data;
};

struct Target {
  std::string_view name;
  /// For SolverOptions. Throws if the framework cannot run the schedule.
  std::vector<KindRule> (*rules)(const Problem&, const TaskGraph&);
  /// The plan must obey one of the rules.
  Export (*write)(const Problem&, const TaskGraph&, const StagePlan&);
};

/// Throws for an unknown name, suggesting the nearest.
const Target& target_named(const Data& name);

}  // namespace shardwright::pipeline
