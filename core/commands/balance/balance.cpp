// balance: which layers go on which stage, and which are recomputed.
#include <fmt/format.h>

#include "commands/balance/parts.hpp"
#include "commands/commands.hpp"
#include "cost/coverage.hpp"
#include "output/single_files.hpp"
#include "pipeline/files/targets.hpp"
#include "pipeline/show/svg.hpp"
#include "pipeline/show/table.hpp"

namespace shardwright {
namespace {
using namespace pipeline;

std::string picture_of(const BalanceInput& input, const ScoredPlan& best) {
  const auto& [name, problem, graph, given, accuracy] = input;
  const std::string title = fmt::format("{}{}{}, step time {}, bubble {:.1f}%", name, name.empty() ? "" : ": ",
                                        graph.name(), duration(best.score.step_time), 100 * best.score.bubble());
  return timeline_svg(graph, play(graph, cell_costs(problem, graph, best.plan), problem.constant_mb), problem.limit_mb,
                      title);
}

}  // namespace

Result balance_command(const Context& context) {
  const Data& own = context.settings["balance"];
  const Data& output = context.settings["output"]["path"];
  const Data& page = context.settings["report"];
  guard_files(context, {output, own["svg"], page});
  if (own.has("calibrate")) return calibrate(context);

  const Target* target = own.has("export") ? &target_named(own["export"]) : nullptr;
  const BalanceInput input = read_balance_input(context);
  if (own.has("svg")) require_drawable(input.graph);
  SolverOptions options{.effort = own.integer("effort", 1)};
  if (target != nullptr) options.rules = target->rules(input.problem, input.graph);
  const Solution solution = solve(input.problem, input.graph, options, context.work);

  Result result = balance_report(input, solution);
  if (!input.accuracy.is_null()) {
    result.data.set("accuracy", input.accuracy);
    result.text =
        fmt::format("{}\n{}\nin seconds and MiB, estimated, without the transfers between stages and the update\n{}",
                    input.name, result.text, cost::accuracy_text(input.accuracy));
  }
  if (!page.is_null()) write_file(context, page, balance_page(input, solution.best, result.text));
  if (own.has("svg")) write_file(context, own["svg"], picture_of(input, solution.best));
  if (!result.ok) {
    if (target != nullptr) result.text += fmt::format("only plans that {} can run were tried\n", target->name);
    return result;
  }
  std::string saved = result.data.json(2) + "\n";
  if (target != nullptr) {
    Export exported = target->write(input.problem, input.graph, solution.best.plan);
    result.data.set(target->name, std::move(exported.data));
    result.text += fmt::format("\nfor {}:\n{}", target->name, exported.text);
    saved = std::move(exported.text);
  }
  if (!output.is_null()) write_file(context, output, saved);
  return result;
}

}  // namespace shardwright
