// One training step of a plan, played through. Transfers between stages take no time.
#pragma once

#include <vector>

#include "pipeline/problem.hpp"
#include "pipeline/task_graph.hpp"

namespace shardwright::pipeline {

/// Sums of the same figures in another order may differ by this much, and still fit.
inline constexpr double memory_slack_mb = 1e-6;

/// For one micro-batch, head and tail included.
struct CellCost {
  double forward_time = 0;
  double backward_time = 0;
  double activation_mb = 0;
  double parameter_mb = 0;
};

struct StageScore {
  double busy_time = 0;
  /// The share of the step that it spends idle.
  double bubble = 0;
  double resident_mb = 0;
  double peak_mb = 0;
};

struct Score {
  double step_time = 0;
  std::vector<StageScore> stages;
  bool fits = false;

  double bubble() const;
  std::size_t fullest_stage() const;
  double peak_mb() const { return stages[fullest_stage()].peak_mb; }
};

struct TimedTask {
  Task task;
  double start = 0;
  double end = 0;
  /// The stage's memory once the task has taken or freed its activations.
  double memory_mb = 0;
};

/// For each stage, its tasks in order.
using Timeline = std::vector<std::vector<TimedTask>>;

/// Throws, saying which rule it breaks, for a plan that is not valid.
std::vector<CellCost> cell_costs(const Problem& problem, const TaskGraph& graph, const StagePlan& plan);

Timeline play(const TaskGraph& graph, const std::vector<CellCost>& cells, double constant_mb);
Score simulate(const TaskGraph& graph, const std::vector<CellCost>& cells, double constant_mb, double limit_mb);
Score simulate(const Problem& problem, const TaskGraph& graph, const StagePlan& plan);

}  // namespace shardwright::pipeline
