#include "pipeline/simulator.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright::pipeline {
namespace {

[[noreturn]] void refuse_plan(const std::string& cause) { throw Error("the plan is not valid", {.cause = cause}); }

void require_valid(const Problem& problem, const TaskGraph& graph, const StagePlan& plan) {
  if (plan.cells.size() != graph.cells())
    refuse_plan(fmt::format("it has {} cells, and pp × vpp is {}", plan.cells.size(), graph.cells()));
  const auto place = [&](std::size_t k) {
    return fmt::format("chunk {} of stage {}", graph.chunk_of(k), graph.stage_of(k));
  };
  std::size_t reached = 0;
  for (std::size_t b = 0; b < problem.bodies.size(); ++b) {
    const Body& body = problem.bodies[b];
    std::int64_t placed = 0;
    for (std::size_t k = 0; k < graph.cells(); ++k) {
      const KindCounts& counts = plan.cells[k].at(b);
      for (const Recompute kind : body.recompute.not_offered()) {
        if (counts[kind] != 0)
          refuse_plan(fmt::format("{} uses `{}`, which `{}` does not offer", place(k), name_of(kind), body.name));
      }
      if (std::ranges::min(counts.values) < 0) refuse_plan(place(k) + " has a negative count");
      if (total(counts) == 0) continue;
      if (k < reached) refuse_plan(fmt::format("`{}` starts before the body before it has ended", body.name));
      reached = k;
      placed += total(counts);
    }
    if (placed != body.layers)
      refuse_plan(fmt::format("it places {} of `{}`, which has {}", plural(placed, "layer"), body.name, body.layers));
  }
  for (std::size_t k = 0; k < graph.cells(); ++k) {
    if (total(plan.kinds_in(k)) < fewest_layers(k, graph.cells())) refuse_plan(place(k) + " is empty");
  }
}

void add_end(CellCost& cell, const EndLayer& layer) {
  cell.forward_time += layer.forward_time;
  cell.backward_time += layer.backward_time;
  cell.parameter_mb += layer.parameter_mb;
}

double resident_mb(const TaskGraph::Stage& stage, const std::vector<CellCost>& cells, double constant_mb) {
  for (const std::size_t k : stage.cells) constant_mb += cells[k].parameter_mb;
  return constant_mb;
}

}  // namespace

double Score::bubble() const {
  double sum = 0;
  for (const StageScore& stage : stages) sum += stage.bubble;
  return sum / static_cast<double>(stages.size());
}

std::size_t Score::fullest_stage() const {
  return std::ranges::max_element(stages, {}, &StageScore::peak_mb) - stages.begin();
}

std::vector<CellCost> cell_costs(const Problem& problem, const TaskGraph& graph, const StagePlan& plan) {
  require_valid(problem, graph, plan);
  std::vector<CellCost> cells(graph.cells());
  for (std::size_t k = 0; k < cells.size(); ++k) {
    for (std::size_t b = 0; b < problem.bodies.size(); ++b) {
      const Body& body = problem.bodies[b];
      for (const auto& [kind, cost] : body.recompute.costs) {
        const auto layers = static_cast<double>(plan.cells[k][b][kind]);
        cells[k].forward_time += layers * body.forward_time;
        cells[k].backward_time += layers * cost.backward_time;
        cells[k].activation_mb += layers * cost.activation_mb;
        cells[k].parameter_mb += layers * body.parameter_mb;
      }
    }
  }
  add_end(cells.front(), problem.head);
  add_end(cells.back(), problem.tail);
  return cells;
}

Timeline play(const TaskGraph& graph, const std::vector<CellCost>& cells, double constant_mb) {
  Durations durations(cells.size());
  for (std::size_t k = 0; k < cells.size(); ++k) durations.set(k, cells[k].forward_time, cells[k].backward_time);
  std::vector<double> finish;
  graph.time(durations, finish);
  Timeline timeline;
  for (const TaskGraph::Stage& stage : graph.stages()) {
    std::vector<TimedTask>& row = timeline.emplace_back();
    row.reserve(stage.tasks.size());
    const double resident = resident_mb(stage, cells, constant_mb);
    // Counted, not summed as it goes, so that rounding cannot build up over a long step.
    std::vector<double> live(stage.cells.size());
    for (std::size_t t = 0; t < stage.tasks.size(); ++t) {
      const Task& task = stage.tasks[t];
      live[graph.chunk_of(task.cell)] += change_in_flight(task.pass);
      double memory = resident;
      for (std::size_t c = 0; c < live.size(); ++c) memory += live[c] * cells[stage.cells[c]].activation_mb;
      const double end = finish[stage.nodes[t]];
      row.push_back({task, end - durations[Durations::slot(task.cell, task.pass)], end, memory});
    }
  }
  return timeline;
}

Score simulate(const TaskGraph& graph, const std::vector<CellCost>& cells, double constant_mb, double limit_mb) {
  const Timeline timeline = play(graph, cells, constant_mb);
  Score score;
  for (const auto& row : timeline) score.step_time = std::max(score.step_time, row.back().end);
  for (std::size_t s = 0; s < timeline.size(); ++s) {
    StageScore& stage = score.stages.emplace_back();
    for (const std::size_t k : graph.stages()[s].cells) {
      stage.busy_time +=
          static_cast<double>(graph.shape().micro_batches) * (cells[k].forward_time + cells[k].backward_time);
    }
    stage.bubble = score.step_time > 0 ? std::max(0.0, 1 - stage.busy_time / score.step_time) : 0;
    stage.resident_mb = resident_mb(graph.stages()[s], cells, constant_mb);
    stage.peak_mb = std::ranges::max(timeline[s], {}, &TimedTask::memory_mb).memory_mb;
  }
  score.fits = score.peak_mb() <= limit_mb + memory_slack_mb;
  return score;
}

Score simulate(const Problem& problem, const TaskGraph& graph, const StagePlan& plan) {
  return simulate(graph, cell_costs(problem, graph, plan), problem.constant_mb, problem.limit_mb);
}

}  // namespace shardwright::pipeline
