// The frameworks that a plan can be exported to. Each runs only some plans, and the search keeps to those.
#pragma once

#include <shardwright/data.hpp>
#include <shardwright/error.hpp>

#include "base/text.hpp"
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

/// Every layer is of this kind.
KindRule only_kind(Recompute only);

/// The entry of a table with this `name`, in any letter case. Throws for an unknown one, suggesting the nearest.
template <class Table>
const auto& export_target(const Table& table, const Data& name) {
  std::vector<std::string> names;
  for (const auto& target : table) {
    if (target.name == lower(name.as_text())) return target;
    names.emplace_back(target.name);
  }
  throw Error("cannot export to `" + name.as_text() + "`",
              {.where = name.origin(), .works = suggest(name.as_text(), names)});
}

const Target& target_named(const Data& name);

}  // namespace shardwright::pipeline
