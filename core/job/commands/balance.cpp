// balance: which layers go on which stage, and which are recomputed.
#include "job/commands/balance.hpp"

#include <fmt/format.h>

#include "cost/coverage.hpp"
#include "job/commands/balance_steps.hpp"
#include "job/commands/estimate.hpp"
#include "job/commands/single_files.hpp"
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

Result balance(const Context& context) {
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

const std::vector<Option>& own_options() {
  using enum OptionType;
  static const std::vector<Option> all{
      {"balance.layers", "LAYERS", path, "", "a JSON file with each layer's time and memory; with --gpu, a model"},
      {"balance.micro_batches", "--micro-batches", count, "N", "micro-batches in a step"},
      {"balance.memory", "--memory", other, "SIZE", "the limit for each stage: a number of MB, or such as 80GB"},
      {"balance.constant_memory", "--constant-memory", other, "SIZE", "what each stage holds besides its layers"},
      {"balance.schedule", "--schedule", text, "NAME", "one that `plugins` lists (default: 1f1b, or interleaved)"},
      {"balance.effort", "--effort", count, "N", "search N times as long (default: 1)"},
      {"balance.export", "--export", text, "TARGET",
       "the best plan that megatron or mindformers can run, in its terms"},
      {"balance.score", "--score", path, "FILE", "show your own plan beside ours: MindFormers YAML, or plan JSON"},
      {"balance.svg", "--svg", path, "FILE", "draw the timeline, and memory over time"},
      {"balance.average", "--average", paths, "FILE", "another profile of the same layers; may be repeated"},
      {"balance.twice_forward", "--twice-forward", flag, "", "take a plain backward as two forwards, as SAPP does"},
      {"balance.calibrate", "--calibrate", path, "FILE", "instead, fit layer sizes to this YAML of dry-run peaks"},
  };
  return all;
}

}  // namespace

std::vector<Option> balance_options() { return own_options(); }

Command balance_command() {
  std::vector<std::string_view> keys{"mesh.pp", "mesh.vpp"};
  for (const Option& own : own_options()) keys.push_back(own.key);
  for (const std::string_view key : training_keys()) keys.push_back(key);
  keys.insert(keys.end(), {"report", "output.path", "output.force"});
  return {"balance",
          "Choose each pipeline stage's layers, and which of them to recompute",
          {"balance configs/balance-layers.json --pp 4 --vpp 2 --micro-batches 8 --memory 40GB -o plan.json",
           "balance layers.json --memory 58GiB --score train.yaml --export mindformers --svg step.svg",
           "balance meta-llama/Llama-3.1-70B --gpu H100-80GB --tp 8 --pp 4 --seq 8k --micro-batches 16",
           "balance --calibrate dry-runs.yaml -o layers.json"},
          keys,
          balance};
}

}  // namespace shardwright
