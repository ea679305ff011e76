// estimate: memory on each stage and the time of a step, for one layout.
#include <fmt/format.h>

#include <shardwright/files.hpp>
#include <shardwright/planner.hpp>
#include <shardwright/text.hpp>

#include "cost/balancing.hpp"
#include "cost/coverage.hpp"
#include "estimate/parts.hpp"
#include "pipeline/files/plan_file.hpp"

namespace shardwright {
namespace {
using namespace cost;

/// A plan from `balance MODEL` also says which blocks are recomputed. Any other gives only their counts.
Cells chosen_cells(const Data& settings, const Data& plan_file, TrainingJob& job, const ParallelConfig& layout) {
  if (!plan_file.is_null() && !settings["training"].has("recompute")) {
    const pipeline::Problem problem = problem_for(job.estimator, layout, job.training, estimated_kinds);
    const pipeline::TaskGraph& graph = job.estimator.short_graph(layout, job.training);
    const Data layers = read_json_file(plan_file.as_text()).at("layers");
    if (layers.has(problem.bodies.front().name)) {
      const pipeline::StagePlan plan = plan_from_layers(layers, problem, graph);
      pipeline::cell_costs(problem, graph, plan);
      return cells_of(plan);
    }
  }
  const Data& counts = settings["pipeline"]["layers"];
  const std::vector<std::string> blocks(job.estimator.model().blocks().size());
  if (const std::int64_t most = std::ssize(blocks) + pipeline::end_cells; counts.is_null()) {
    if (layout.pp * layout.vpp <= most) return job.estimator.usual_cells(layout, job.training);
    throw Error(
        fmt::format("cannot deal {} over pp {} × vpp {}", plural(std::ssize(blocks), "block"), layout.pp, layout.vpp),
        {.where = settings["mesh"]["pp"].origin(), .works = fmt::format("pp × vpp up to {}", most)});
  }
  Stages stages{.vpp = layout.vpp, .counts = Shape(), .where = counts.origin()};
  for (const Data& size : counts.as_list()) stages.counts->push_back(size.as_count(0));
  Cells cells;
  for (const auto& cell : deal_blocks(blocks, layout.pp, stages)) cells.emplace_back(cell.size(), layout.recompute);
  return cells;
}

Result estimate_training(const Session& session) {
  const Data settings = pipeline::with_stage_plan(session.settings(), session.registry());
  if (!std::ranges::is_sorted(settings["pipeline"]["places"].as_ints())) {
    throw Error("the stage plan is for a schedule that does not loop over the stages",
                {.where = session.settings()["pipeline"]["plan"].origin(), .works = "a plan for 1f1b or interleaved"});
  }
  const ParallelConfig layout = layout_from(constraints_of(settings));
  TrainingJob job(session, default_trainer, layout.dp * layout.micro_batch * layout.pp);
  require_trainable(layout, job.training, settings["training"]["global_batch"].origin());
  Cells cells = chosen_cells(settings, session.settings()["pipeline"]["plan"], job, layout);
  const Case placed = job.estimator.case_with(cells, layout, job.training);
  const Candidate candidate{placed, std::move(cells), job.estimator.estimate(placed, job.training)};

  Result result{.ok = candidate.estimate.verdict != Verdict::overflows, .data = estimate_data(job, candidate)};
  const std::string title = title_of(job, layout.gpus());
  result.text = fmt::format("{}\n{}", title, estimate_text(candidate, result.data));
  if (!settings.has("report")) return result;
  report::Page page(title);
  page.listing(
      fmt::format("{}\n{}\n{}", to_string(layout), summary_of(result.data), accuracy_text(result.data["accuracy"])));
  add_estimate(page, session, job, candidate);
  session.write_file(settings["report"], page.html());
  return result;
}

}  // namespace

Result estimate_command(const Session& session) {
  const Data& settings = session.settings();
  const Data& own = settings["estimate"];
  if (own.has("table") || own.has("calibrate")) {
    session.guard_files({settings["output"]["path"]});
    std::vector<std::string> in_the_rows = training_keys();
    std::erase(in_the_rows, "training.stack");
    in_the_rows.insert(in_the_rows.end(),
                       {"model", "mesh.pp", "mesh.vpp", "cluster.memory", "estimate.serve", "report"});
    if (own.has("calibrate")) in_the_rows.emplace_back("estimate.table");
    session.refuse_settings(in_the_rows, own.has("calibrate") ? "--calibrate" : "--table");
    return own.has("calibrate") ? calibrate_trainer(session) : estimate_table(session);
  }
  if (settings["output"]["path"].origin() == "--output") session.refuse_settings({"output.path"}, "estimating a model");
  session.guard_files(Data::List(1, settings["report"]));
  return own.flag("serve") ? estimate_serving(session) : estimate_training(session);
}

}  // namespace shardwright
