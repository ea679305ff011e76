#include "pipeline/table.hpp"

#include <fmt/format.h>

#include <cmath>
#include <shardwright/text.hpp>

namespace shardwright::pipeline {
namespace {

constexpr int bar_width = 24;

std::string memory_bar(const StageScore& stage, double full_mb) {
  std::string bar;
  for (int i = 0; i < bar_width; ++i) {
    const double at = full_mb * (i + 0.5) / bar_width;
    bar += at < stage.resident_mb ? "█" : at < stage.peak_mb ? "▒" : "·";
  }
  return bar;
}

}  // namespace

std::string megabytes(double mb) {
  const double whole = std::ceil(mb - memory_slack_mb / 4);
  return (whole < 1e18 ? with_commas(static_cast<std::int64_t>(whole)) : fmt::format("{:g}", whole)) + " MB";
}

std::string duration(double time) { return time < 1e5 ? fmt::format("{:.6g}", time) : fmt::format("{:.0f}", time); }

std::string stage_table(const TaskGraph& graph, const ScoredPlan& scored, double limit_mb) {
  std::vector<Recompute> used;
  std::vector<std::string> heading{"stage", "layers"};
  for (const Recompute kind : std::span(recompute_kinds).subspan(1)) {
    bool is_used = false;
    for (std::size_t k = 0; k < graph.cells(); ++k) is_used |= scored.plan.kinds_in(k)[kind] > 0;
    if (!is_used) continue;
    used.push_back(kind);
    heading.emplace_back(name_of(kind));
  }
  heading.insert(heading.end(), {"bubble", "peak", "█ resident ▒ activations"});
  std::vector<std::vector<std::string>> rows{heading};
  for (std::size_t s = 0; s < graph.stages().size(); ++s) {
    const auto by_chunk = [&](const auto& count) {
      std::vector<std::string> counts;
      for (const std::size_t k : graph.stages()[s].cells)
        counts.push_back(std::to_string(count(scored.plan.kinds_in(k))));
      return join(counts, "+");
    };
    const StageScore& stage = scored.score.stages[s];
    std::vector<std::string> row{std::to_string(s), by_chunk(total)};
    for (const Recompute kind : used) row.push_back(by_chunk([&](const KindCounts& n) { return n[kind]; }));
    row.insert(row.end(), {fmt::format("{:.1f}%", 100 * stage.bubble), megabytes(stage.peak_mb),
                           memory_bar(stage, std::max(limit_mb, scored.score.peak_mb()))});
    if (stage.peak_mb > limit_mb + memory_slack_mb) row.push_back("over by " + megabytes(stage.peak_mb - limit_mb));
    rows.push_back(std::move(row));
  }
  return aligned(rows);
}

}  // namespace shardwright::pipeline
