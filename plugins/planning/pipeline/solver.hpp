// Finding the plan with the shortest simulated step that fits the memory limit.
#pragma once

#include <shardwright/work.hpp>
#include <vector>

#include "pipeline/search/menus.hpp"
#include "pipeline/simulator.hpp"

namespace shardwright::pipeline {

inline constexpr std::int64_t max_effort = 1000;

struct SolverOptions {
  /// Rounds of search. The time is proportional, and more never gives a slower plan.
  std::int64_t effort = 1;
  /// Of each round's usual length, for a caller that has many problems.
  double share = 1;
  /// All cells of the plan obey one of these.
  std::vector<RecomputeRule> rules{RecomputeRule()};
};

struct ScoredPlan {
  StagePlan plan;
  Score score;
};

struct Solution {
  /// If its score does not fit, nothing does, and this is the plan that needs the least memory.
  ScoredPlan best;
  /// When it fits: no plan that fits is faster than this.
  double lower_bound = 0;
  /// When it does not: whether every leaner plan was ruled out.
  bool least_memory_proven = false;
};

/// The result depends on the arguments alone, and not on the number of threads.
Solution solve(const Problem& problem, const TaskGraph& graph, const SolverOptions& options, Work& work);

/// What people do by hand: equal cells, and one kind for every layer. It is the fastest such plan that fits, or
/// else the leanest. A body that lacks the kind takes the next that it offers.
ScoredPlan even_split(const Problem& problem, const TaskGraph& graph);

}  // namespace shardwright::pipeline
