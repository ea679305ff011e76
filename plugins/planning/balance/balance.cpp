// balance: which layers go on which stage, and which are recomputed.
#include <fmt/format.h>

#include "balance/parts.hpp"
#include "commands.hpp"
#include "cost/coverage.hpp"
#include "cost/stage_loads.hpp"
#include "pipeline/exporting.hpp"
#include "pipeline/table.hpp"
#include "report/timeline.hpp"

namespace shardwright {
namespace {
using namespace pipeline;

std::string picture_of(const BalanceInput& input, const ScoredPlan& best) {
  const auto& [name, problem, graph, given, accuracy] = input;
  const std::string title = fmt::format("{}{}{}, step time {}, bubble {:.1f}%", name, name.empty() ? "" : ": ",
                                        graph.name(), duration(best.score.step_time), 100 * best.score.bubble());
  return report::timeline_svg(graph, play(graph, cell_costs(problem, graph, best.plan), problem.constant_mb),
                              problem.limit_mb, title);
}

Launch launch_of(const BalanceInput& input, const StagePlan& plan) {
  Launch launch{pipeline_of(input.graph, input.problem.layers()), cells_of(plan)};
  const PipelineShape& shape = input.graph.shape();
  launch.job = {{"mesh", {{"pp", shape.stages}, {"vpp", shape.chunks}}},
                {"pipeline", {{"layers", cost::sizes_of(launch.cells)}}}};
  return launch;
}

}  // namespace

Result balance_command(const Session& session) {
  const Data& own = session.settings()["balance"];
  const Data& output = session.settings()["output"]["path"];
  const Data& page = session.settings()["report"];
  session.guard_files({output, own["svg"], page});
  if (own.has("calibrate")) return calibrate(session);

  const std::string target = own.has("export") ? exporter_name(session.registry(), own["export"]) : "";
  const Exporter* exporter = target.empty() ? nullptr : &session.registry().get<Exporter>(target);
  const BalanceInput input = read_balance_input(session);
  if (own.has("svg")) report::require_drawable(input.graph);
  SolverOptions options{.effort = own.integer("effort", 1)};
  if (exporter != nullptr) options.rules = rules_of(*exporter, input.problem, input.graph);
  const Solution solution = solve(input.problem, input.graph, options, session.work());

  Result result = balance_report(input, solution);
  if (!input.accuracy.is_null()) {
    result.data.set("accuracy", input.accuracy);
    result.text =
        fmt::format("{}\n{}\nin seconds and MiB, estimated, without the transfers between stages and the update\n{}",
                    input.name, result.text, cost::accuracy_text(input.accuracy));
  }
  if (!page.is_null()) session.write_file(page, balance_page(input, solution.best, result.text));
  if (own.has("svg")) session.write_file(own["svg"], picture_of(input, solution.best));
  if (!result.ok) {
    if (exporter != nullptr) result.text += fmt::format("only plans that {} can run were tried\n", target);
    return result;
  }
  std::string saved = result.data.json(2) + "\n";
  if (exporter != nullptr) {
    Export exported = exporter->write(launch_of(input, solution.best.plan));
    result.data.set(target, std::move(exported.data));
    result.text += fmt::format("\nfor {}:\n{}", target, exported.text);
    saved = std::move(exported.text);
  }
  if (!output.is_null()) session.write_file(output, saved);
  return result;
}

}  // namespace shardwright
