// One estimate as JSON, as text and as part of a page.
#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "cost/coverage.hpp"
#include "estimate/parts.hpp"
#include "report/charts.hpp"
#include "report/sections.hpp"

namespace shardwright {
namespace {
using namespace cost;

using Rows = std::vector<std::vector<std::string>>;

Data stages_data(const Candidate& candidate) {
  const std::size_t stages = candidate.estimate.stages.size();
  Data all;
  for (std::size_t s = 0; s < stages; ++s) {
    pipeline::CellKinds blocks;
    for (std::size_t k = s; k < candidate.cells.size(); k += stages)
      blocks.insert(blocks.end(), candidate.cells[k].begin(), candidate.cells[k].end());
    Data memory;
    for (const auto& [name, part] : memory_parts) memory.set(name, candidate.estimate.stages[s].*part / gib);
    all.push({{"blocks", blocks.size()},
              {"recomputed", std::ssize(blocks) - std::ranges::count(blocks, Recompute::none)},
              {"needed_gib", candidate.estimate.stages[s].needed() / gib},
              {"parts_gib", std::move(memory)}});
  }
  return all;
}

/// Of a long pipeline, the ends and the fullest stage.
std::string memory_table(const Data& data) {
  constexpr std::size_t max_rows = 16;
  const Data::List& stages = data["stages"].as_list();
  const auto fullest = static_cast<std::size_t>(data["fullest_stage"].as_int());
  Rows rows{{"stage", "blocks", "recomputed"}};
  for (const auto& [name, part] : memory_parts) rows.front().emplace_back(name);
  rows.front().emplace_back("GiB");
  for (std::size_t s = 0; s < stages.size(); ++s) {
    if (stages.size() > max_rows && s >= 2 && s + 2 < stages.size() && s != fullest) {
      if (rows.back().size() > 1) rows.push_back({"..."});
      continue;
    }
    auto& row =
        rows.emplace_back(std::vector{std::to_string(s), stages[s]["blocks"].json(), stages[s]["recomputed"].json()});
    for (const auto& [name, size] : stages[s]["parts_gib"].as_table())
      row.push_back(fmt::format("{:.1f}", size.as_real()));
    row.push_back(fmt::format("{:.1f}{}", stages[s]["needed_gib"].as_real(),
                              s == fullest && stages.size() > 1 ? "  fullest" : ""));
  }
  return aligned(rows);
}

std::string time_table(const Data& data) {
  Rows rows{{"time"}, {"s"}, {"share"}};
  for (const auto& [name, seconds] : data["parts_s"].as_table()) {
    if (seconds.as_real() == 0) continue;
    rows[0].push_back(name);
    rows[1].push_back(fmt::format("{:.3f}", seconds.as_real()));
    rows[2].push_back(fmt::format("{:.1f}%", 100 * seconds.as_real() / data["step_s"].as_real()));
  }
  return aligned(rows);
}

template <class Sums, std::size_t size>
report::Markup bars_of(const std::array<NamedPart<Sums>, size>& parts, const std::vector<Sums>& all, const char* label,
                       double unit, const char* unit_name, double limit) {
  std::vector<std::string> names;
  for (const auto& [name, part] : parts) names.emplace_back(name);
  std::vector<report::Bar> bars;
  for (const Sums& sums : all) {
    bars.push_back({fmt::format(fmt::runtime(label), bars.size()), {}});
    for (const auto& [name, part] : parts) bars.back().values.push_back(sums.*part / unit);
  }
  return report::stacked_bars(names, bars, unit_name, limit / unit);
}

}  // namespace

Data plan_of(const Session& session, Data settings) {
  settings.set("seq", {});
  settings.set("report", {});
  return session.with(std::move(settings)).ask("plan");
}

std::string title_of(const TrainingJob& job, std::int64_t gpus) {
  const Training& training = job.training;
  return fmt::format("{} on {} × {}: {} × {} tokens a step, {}{}, {}", job.input->label(), with_commas(gpus),
                     training.gpu.name, with_commas(training.global_batch), with_commas(training.seq),
                     training.fp8 ? "fp8" : "bf16", training.plain_attention ? ", plain attention" : "",
                     job.trainer.label());
}

Data estimate_data(TrainingJob& job, const Candidate& candidate) {
  const ParallelConfig& layout = candidate.placed.layout;
  const Estimate& estimate = candidate.estimate;
  Data time;
  for (const auto& [name, part] : time_parts) time.set(name, estimate.time.*part);
  return {{"layout", to_data(layout)},
          {"verdict", name_of(estimate.verdict)},
          {"step_s", estimate.time.total()},
          {"utilisation", job.estimator.utilisation(layout, job.training, estimate.time.total())},
          {"peak_gib", estimate.allocated() / gib},
          {"needed_gib", estimate.peak().needed() / gib},
          {"memory_gib", job.training.gpu.memory_bytes / gib},
          {"fullest_stage", estimate.fullest},
          {"stages", stages_data(candidate)},
          {"parts_s", std::move(time)},
          {"accuracy", accuracy_of(job.trainer, traits_of(layout, job.training, job.estimator.model()))}};
}

std::string summary_of(const Data& data) {
  return fmt::format("{}: stage {} needs {:.1f} of {:.1f} GiB; a step takes {:.4g} s, at {:.1f}% utilisation",
                     data.text("verdict"), data["fullest_stage"].as_int(), data["needed_gib"].as_real(),
                     data["memory_gib"].as_real(), data["step_s"].as_real(), 100 * data["utilisation"].as_real());
}

std::string estimate_text(const Candidate& candidate, const Data& data) {
  return fmt::format("{}\n\n{}\n{}\n{}\n{}", to_string(candidate.placed.layout), memory_table(data), time_table(data),
                     summary_of(data), accuracy_text(data["accuracy"]));
}

void add_estimate(report::Page& page, const Session& session, TrainingJob& job, const Candidate& candidate) {
  const ParallelConfig& layout = candidate.placed.layout;
  const Estimate& estimate = candidate.estimate;
  const double limit = job.training.gpu.memory_bytes;
  page.heading("Memory by stage");
  page.figure(bars_of(memory_parts, estimate.stages, "stage {}", gib, "GiB", limit));
  page.heading("Where the time goes");
  page.figure(bars_of(time_parts, {estimate.time}, "a step", 1, "s", 0));
  const pipeline::TaskGraph& graph = job.estimator.short_graph(layout, job.training);
  report::add_timeline(page, graph, play(graph, cell_costs(candidate.placed, job.training, estimate), 0), limit / mib,
                       layout.micro_batches(job.training.global_batch));
  Data settings = settings_for(session, layout);
  settings.set("pipeline", {{"layers", sizes_of(candidate.cells)}});
  report::add_tensor_cuts(page, plan_of(session, settings));
}

}  // namespace shardwright
