// Simulated annealing on the step time itself, among plans that fit.
#pragma once

#include <shardwright/work.hpp>

#include "pipeline/search/draft.hpp"

namespace shardwright::pipeline {

struct Annealing {
  std::uint64_t seed = 0;
  /// Counted in nodes of the task graph timed, never in seconds, so that the result depends on nothing else.
  double budget = 0;
  /// The loss accepted at first, in units of one mean layer's forward and backward.
  double heat = 0;
};

struct Annealed {
  Sketch sketch;
  double step_time = 0;
};

/// `start` must fit. So does the result, which is no slower.
Annealed anneal(const Problem& problem, const TaskGraph& graph, const RecomputeRule& rule, const Sketch& start,
                const Annealing& annealing, Work& work);

}  // namespace shardwright::pipeline
