// What `balance` says about its plan and the others, as text and as JSON.
#include <fmt/format.h>

#include <cmath>
#include <shardwright/text.hpp>

#include "balance/parts.hpp"
#include "pipeline/files/plan_file.hpp"
#include "pipeline/table.hpp"

namespace shardwright {
namespace {
using namespace pipeline;

/// Without the noise that summing leaves in the last digits.
double tidy(double value) { return std::strtod(fmt::format("{:.13g}", value).c_str(), nullptr); }

double share_saved(double before, double after) { return before > 0 ? (tidy(before) - tidy(after)) / before : 0; }

Data plan_data(const BalanceInput& input, const ScoredPlan& scored) {
  Data peaks;
  Data bubbles;
  for (const StageScore& stage : scored.score.stages) {
    peaks.push(tidy(stage.peak_mb));
    bubbles.push(tidy(stage.bubble));
  }
  return {{"fits", scored.score.fits},
          {"layers", layers_data(input.problem, input.graph, scored.plan)},
          {"step_time", tidy(scored.score.step_time)},
          {"bubble", tidy(scored.score.bubble())},
          {"stage_bubbles", std::move(bubbles)},
          {"peak_memory", std::move(peaks)}};
}

Data rival_data(const BalanceInput& input, const Rival& rival, const Score& ours) {
  Data data = plan_data(input, rival.scored);
  data.set("name", rival.name);
  data.set("gain", ours.fits && rival.scored.score.fits
                       ? Data(share_saved(rival.scored.score.step_time, ours.step_time))
                       : Data());
  return data;
}

std::string even_split_name(const StagePlan& plan) {
  std::vector<std::string> kinds;
  for (const Recompute kind : recompute_kinds) {
    const auto has_it = [&](const std::vector<KindCounts>& cell) {
      return std::ranges::any_of(cell, [&](const KindCounts& counts) { return counts[kind] > 0; });
    };
    if (std::ranges::any_of(plan.cells, has_it)) kinds.emplace_back(name_of(kind));
  }
  return fmt::format("even split ({})", join(kinds));
}

std::string comparison(const Score& ours, const std::vector<Rival>& rivals) {
  const auto row = [&](const std::string& name, const Score& score) {
    std::string verdict = fmt::format("does not fit on stage {}", score.fullest_stage());
    if (score.fits)
      verdict = &score == &ours ? "" : fmt::format("{:.1f}%", 100 * share_saved(score.step_time, ours.step_time));
    return std::vector{name, duration(score.step_time), fmt::format("{:.1f}%", 100 * score.bubble()),
                       megabytes(score.peak_mb()), verdict};
  };
  std::vector<std::vector<std::string>> rows{{"plan", "step time", "bubble", "peak", "our gain"},
                                             row("balanced", ours)};
  for (const Rival& rival : rivals) rows.push_back(row(rival.name, rival.scored.score));
  return aligned(rows);
}

void add_overflow(Result& result, const Solution& solution, double limit_mb) {
  const Score& score = solution.best.score;
  const bool proven = solution.least_memory_proven;
  result.data.set("overflowing_stage", score.fullest_stage());
  result.data.set("least_memory", tidy(score.peak_mb()));
  result.data.set("least_memory_proven", proven);
  result.text += fmt::format("\n{} in {}: stage {} overflows even in the leanest plan{}, shown above\n",
                             proven ? "nothing fits" : "nothing found fits", megabytes(std::floor(limit_mb)),
                             score.fullest_stage(), proven ? "" : " found");
  result.text +=
      fmt::format("the least memory that would do{} is {}: --memory {:.0f}\n", proven ? "" : ", of those found,",
                  megabytes(score.peak_mb()), std::ceil(score.peak_mb() - memory_slack_mb / 4));
}

}  // namespace

Result balance_report(const BalanceInput& input, const Solution& solution) {
  const auto& [name, problem, graph, given, accuracy] = input;
  const Score& ours = solution.best.score;
  const auto [stages, chunks, batches] = graph.shape();
  Result result{.ok = ours.fits, .data = plan_data(input, solution.best)};
  result.data.set("run", {{"stages", stages},
                          {"interleave", chunks},
                          {"micro_batches", batches},
                          {"memory_limit", problem.limit_mb},
                          {"constant_memory", problem.constant_mb},
                          {"schedule", graph.name()}});
  result.text =
      fmt::format("{} on {} × {}, {} micro-batches, {}, within {}\n\n{}", plural(problem.layers(), "layer"),
                  plural(stages, "stage"), plural(chunks, "chunk"), with_commas(batches), graph.name(),
                  megabytes(std::floor(problem.limit_mb)), stage_table(graph, solution.best, problem.limit_mb));

  ScoredPlan even = even_split(problem, graph);
  std::vector<Rival> rivals{{even_split_name(even.plan), std::move(even)}};
  result.data.set("even_split", rival_data(input, rivals.front(), ours));
  Data scored;
  std::string their_tables;
  for (const Rival& rival : given) {
    rivals.push_back(rival);
    scored.push(rival_data(input, rival, ours));
    their_tables += fmt::format("\n{}:\n{}", rival.name, stage_table(graph, rival.scored, problem.limit_mb));
  }
  if (!given.empty()) result.data.set("scored", std::move(scored));

  if (!ours.fits) add_overflow(result, solution, problem.limit_mb);
  result.text += their_tables;
  if (!ours.fits) return result;
  const double gap = share_saved(ours.step_time, solution.lower_bound);
  result.data.set("lower_bound", tidy(solution.lower_bound));
  result.data.set("gap", gap);
  result.text += fmt::format("\n{}\nlower bound {}, gap {:.1f}%\n", comparison(ours, rivals),
                             duration(solution.lower_bound), 100 * gap);
  return result;
}

}  // namespace shardwright
