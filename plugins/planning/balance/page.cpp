// balance --report: the plan and its rivals as a page.
#include <fmt/format.h>

#include "balance/parts.hpp"
#include "pipeline/table.hpp"
#include "report/charts.hpp"
#include "report/sections.hpp"

namespace shardwright {

std::string balance_page(const BalanceInput& input, const pipeline::ScoredPlan& best, const std::string& text) {
  using namespace pipeline;
  constexpr double mb_in_gib = 1024;
  const Problem& problem = input.problem;
  report::Page page(input.name.empty() ? "A balanced pipeline" : input.name);
  page.listing(text);

  std::vector<report::Bar> bars;
  for (const StageScore& stage : best.score.stages) {
    bars.push_back({fmt::format("stage {}", bars.size()),
                    {stage.resident_mb / mb_in_gib, (stage.peak_mb - stage.resident_mb) / mb_in_gib}});
  }
  page.heading("Memory by stage");
  page.figure(report::stacked_bars({"resident", "activations"}, bars, "GiB", problem.limit_mb / mb_in_gib));
  report::add_timeline(page, input.graph,
                       play(input.graph, cell_costs(problem, input.graph, best.plan), problem.constant_mb),
                       problem.limit_mb, input.graph.shape().micro_batches);

  std::vector<Rival> plans{{"balanced", best}, {"even split", even_split(problem, input.graph)}};
  plans.insert(plans.end(), input.given.begin(), input.given.end());
  std::vector<report::Point> points;
  std::vector<std::vector<report::Cell>> rows;
  for (const auto& [name, scored] : plans) {
    const Score& score = scored.score;
    points.push_back({name, name, score.peak_mb() / mb_in_gib, score.step_time, !score.fits});
    rows.push_back({name, report::Cell(duration(score.step_time), score.step_time),
                    report::Cell(fmt::format("{:.1f}%", 100 * score.bubble()), score.bubble()),
                    report::Cell(megabytes(score.peak_mb()), score.peak_mb()), score.fits ? "fits" : "does not fit"});
  }
  page.heading("Time against memory");
  page.figure(report::time_against_memory(points, "GiB on the fullest stage; red does not fit", "step time",
                                          problem.limit_mb / mb_in_gib));
  page.table({"plan", "step time", "bubble", "peak", "verdict"}, rows);
  return page.html();
}

}  // namespace shardwright
