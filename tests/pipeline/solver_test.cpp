// The solver against brute force, on problems small enough to list every plan.
#include "pipeline/solver.hpp"

#include <algorithm>
#include <optional>

#include "../core/support.hpp"
#include "pipeline/exporting.hpp"
#include "pipeline/files/mindformers.hpp"
#include "pipeline/search/random.hpp"

namespace shardwright::pipeline {
namespace {

Problem small_problem(Random& random) {
  const auto up_to = [&](std::size_t most) { return 1.0 + random.below(most); };
  Problem problem{{up_to(9), up_to(9), up_to(90)}, {}, {up_to(20), up_to(40), up_to(200)}, 10, 0};
  for (const std::int64_t layers : {2, 3}) {
    const double forward = up_to(12);
    const double kept = 20 + up_to(60);
    RecomputeProfile kinds{{{Recompute::none, {kept, 2 * forward}}, {Recompute::full, {up_to(9), 3 * forward}}}};
    if (random.one_in(2)) kinds.costs[Recompute::select] = {kept * 0.7, 2.1 * forward};
    if (random.one_in(2)) kinds.costs[Recompute::comm] = {kept * 0.5, 2.3 * forward};
    problem.bodies.push_back({std::to_string(layers), layers, forward, up_to(90), kinds});
  }
  return problem;
}

/// Puts each layer, with each kind, in the cell of the one before it or in a later one.
void list_plans(const Problem& problem, std::vector<CellKinds>& cells, std::size_t layer, std::size_t from,
                std::vector<StagePlan>& plans) {
  const std::vector<std::size_t> owners = problem.body_of_each_layer();
  if (layer == owners.size()) {
    if (std::none_of(cells.begin() + 1, cells.end() - 1, [](const CellKinds& cell) { return cell.empty(); }))
      plans.push_back(plan_from(problem, cells));
    return;
  }
  for (std::size_t k = from; k < cells.size(); ++k) {
    for (const Recompute kind : problem.bodies[owners[layer]].recompute.offered()) {
      cells[k].push_back(kind);
      list_plans(problem, cells, layer + 1, k, plans);
      cells[k].pop_back();
    }
  }
}

/// MindFormers' keys are also read back, so that the exporter is not its own judge.
bool is_written_down(const Exporter& exporter, const Problem& problem, const TaskGraph& graph, const StagePlan& plan) {
  Data data;
  const Launch launch{pipeline_of(graph, problem.layers()), cells_of(plan)};
  if (!testing::error_of([&] { data = exporter.write(launch).data; }).empty()) return false;
  if (data.has("offset")) CHECK(mindformers::plan_from_keys(data, problem, graph.shape()) == plan);
  return true;
}

/// The scores of all plans; or of those that the target, if any, writes down without loss.
std::vector<Score> all_scores(const Problem& problem, const TaskGraph& graph, const Exporter* target) {
  std::vector<CellKinds> cells(graph.cells());
  std::vector<StagePlan> plans;
  list_plans(problem, cells, 0, 0, plans);
  std::vector<Score> scores;
  for (const StagePlan& plan : plans) {
    if (target == nullptr || is_written_down(*target, problem, graph, plan))
      scores.push_back(simulate(problem, graph, plan));
  }
  return scores;
}

void check_against_brute_force(const std::string& schedule, const PipelineShape& shape,
                               const std::string& exporter = {}) {
  static const Host host(testing::shipped_plugins());
  const Exporter* target = exporter.empty() ? nullptr : &host.registry().get<Exporter>(exporter);
  const TaskGraph graph(host.registry().get<Schedule>(schedule), schedule, shape);
  const Callbacks silent;
  Work work(1, silent);
  for (std::uint64_t seed = 0; seed < 2; ++seed) {
    CAPTURE(schedule);
    CAPTURE(seed);
    Random random(seed + 10 * schedule.size());
    Problem problem = small_problem(random);
    const std::vector<Score> scores = all_scores(problem, graph, target);
    const double least_mb = std::ranges::min(scores, {}, &Score::peak_mb).peak_mb();
    SolverOptions options;
    if (target != nullptr) options.rules = rules_of(*target, problem, graph);

    problem.limit_mb = least_mb - 0.01;
    const Solution overflow = solve(problem, graph, options, work);
    CHECK_FALSE(overflow.best.score.fits);
    CHECK(overflow.least_memory_proven);
    CHECK(overflow.best.score.peak_mb() == doctest::Approx(least_mb).epsilon(1e-12));
    for (const double factor : {1.0, 1.4}) {
      problem.limit_mb = least_mb * factor;
      std::optional<double> fastest;
      for (const Score& score : scores) {
        if (score.peak_mb() <= problem.limit_mb + memory_slack_mb)
          fastest = std::min(score.step_time, fastest.value_or(score.step_time));
      }
      const Solution solution = solve(problem, graph, options, work);
      CHECK(solution.best.score.fits);
      CHECK(solution.best.score.step_time == doctest::Approx(*fastest).epsilon(1e-12));
      CHECK(solution.lower_bound <= *fastest * (1 + 1e-12));
      CHECK(solution.lower_bound > *fastest / 2);
      if (target != nullptr) CHECK(is_written_down(*target, problem, graph, solution.best.plan));
    }
  }
}

TEST_CASE("the solver finds the fastest plan and the least memory under every schedule") {
  for (const char* schedule : {"1f1b", "gpipe", "zb_h1"}) check_against_brute_force(schedule, {3, 1, 5});
  for (const char* schedule : {"interleaved", "interleaved_less_memory", "zb_v", "dualpipe_v"})
    check_against_brute_force(schedule, {2, 2, 4});
}

TEST_CASE("the solver finds the fastest plan that an export target can run") {
  for (const std::string name : {"megatron", "mindformers"}) {
    CAPTURE(name);
    check_against_brute_force("1f1b", {2, 1, 5}, name);
    check_against_brute_force("interleaved", {2, 2, 4}, name);
  }
}

}  // namespace
}  // namespace shardwright::pipeline
