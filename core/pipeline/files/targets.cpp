#include "pipeline/files/targets.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <shardwright/error.hpp>

#include "base/text.hpp"
#include "pipeline/files/mindformers.hpp"

namespace shardwright::pipeline {
namespace {

void require_schedule(std::string_view target, const TaskGraph& graph, const std::vector<std::string>& runs) {
  if (contains(runs, graph.name())) return;
  const std::int64_t chunks = std::max<std::int64_t>(2, graph.shape().chunks);
  std::vector<std::string> ways;
  for (const std::string& name : runs)
    ways.push_back(fmt::format("--schedule {} --vpp {}", name, name.starts_with("interleaved") ? chunks : 1));
  throw Error(fmt::format("a plan for `{}` cannot be exported to {}", graph.name(), target),
              {.works = join(ways, ", or ")});
}

/// Each key covers a cell's first layers, so recomputation can only fall off along a cell.
std::vector<KindRule> mindformers_rules(const Problem& /*problem*/, const TaskGraph& graph) {
  require_schedule("MindFormers", graph, {"1f1b", "interleaved", "interleaved_less_memory", "gpipe"});
  return {[](int /*position*/, Recompute before, Recompute kind) {
    return kind <= before && !(before == Recompute::comm && kind == Recompute::select);
  }};
}

Export write_mindformers(const Problem& problem, const TaskGraph& graph, const StagePlan& plan) {
  const PipelineShape& shape = graph.shape();
  const Data keys = mindformers::keys_for(plan.kinds_by_cell(), shape.stages);
  if (mindformers::plan_from_keys(keys, problem, shape) != plan) throw Error("MindFormers cannot express this plan");
  const auto line = [&](const char* key) { return mindformers::yaml_line(keys, key); };
  std::string text =
      fmt::format("parallel_config:\n  pipeline_stage: {}\n  micro_batch_num: {}\n", shape.stages, shape.micro_batches);
  text += fmt::format("model:\n  model_config:\n    pp_interleave_num: {}\n    {}", shape.chunks, line("offset"));
  text += "recompute_config:\n  " + line("recompute") + "  " + line("select_recompute");
  return {text + "  " + line("select_comm_recompute"), keys};
}

/// Megatron's interleaving takes micro-batches in equal groups. Only a single, longer group matches ours otherwise.
bool needs_one_group(const PipelineShape& shape) { return shape.chunks > 1 && shape.micro_batches % shape.stages != 0; }

/// Its flags hold for every cell: one kind throughout, or the first n layers in full.
std::vector<KindRule> megatron_rules(const Problem& problem, const TaskGraph& graph) {
  require_schedule("Megatron", graph, {"1f1b", "interleaved"});
  const auto [stages, chunks, batches] = graph.shape();
  if (needs_one_group(graph.shape()) && batches > 2 * stages) {
    throw Error(fmt::format("Megatron cannot interleave {} micro-batches on {} stages in this order", batches, stages),
                {.works = fmt::format("a multiple of pp: --micro-batches {}", batches - batches % stages)});
  }
  std::vector<KindRule> rules;
  for (const Recompute only : {Recompute::none, Recompute::select, Recompute::full}) rules.push_back(only_kind(only));
  // A larger n differs from `full` throughout only where a cell has more than twice its share of the layers.
  const std::int64_t most = std::min(problem.layers(), 2 * problem.layers() / (stages * chunks) + 2);
  for (int n = 1; n < most; n += 1 + n / 64) {
    rules.emplace_back([n](int position, Recompute /*before*/, Recompute kind) {
      return kind == (position < n ? Recompute::full : Recompute::none);
    });
  }
  return rules;
}

std::vector<std::string> megatron_recompute_flags(const Problem& problem, const StagePlan& plan) {
  const std::vector<KindCounts> cells = plan.kinds_by_cell();
  std::int64_t n = 0;
  for (const KindCounts& cell : cells) n = std::max(n, cell[Recompute::full]);
  const auto all_are = [&](Recompute kind) {
    return std::ranges::all_of(cells, [&](const KindCounts& cell) { return cell[kind] == total(cell); });
  };
  if (all_are(Recompute::none)) return {};
  if (all_are(Recompute::select)) return {"--recompute-granularity", "selective"};
  std::vector<CellKinds> blocks;
  for (const KindCounts& cell : cells)
    std::fill_n(blocks.emplace_back(total(cell), Recompute::none).begin(), std::min(n, total(cell)), Recompute::full);
  if (plan_from(problem, blocks) != plan) throw Error("Megatron cannot express this plan");
  const bool uniform = all_are(Recompute::full);
  return {"--recompute-granularity", "full",
          "--recompute-method",      uniform ? "uniform" : "block",
          "--recompute-num-layers",  std::to_string(uniform ? 1 : n)};
}

Export write_megatron(const Problem& problem, const TaskGraph& graph, const StagePlan& plan) {
  const std::vector<KindCounts> cells = plan.kinds_by_cell();
  std::vector<std::string> runs;
  for (const KindCounts& cell : cells)
    runs.push_back(total(cell) > 2 ? fmt::format("t*{}", total(cell)) : std::string(total(cell), 't'));
  const std::string layout = "E" + join(runs, "|") + "L";
  std::vector<std::string> flags{"--pipeline-model-parallel-size", std::to_string(graph.shape().stages),
                                 "--pipeline-model-parallel-layout", layout};
  if (needs_one_group(graph.shape())) {
    flags.insert(flags.end(),
                 {"--microbatch-group-size-per-virtual-pipeline-stage", std::to_string(graph.shape().micro_batches)});
  }
  for (std::string& word : megatron_recompute_flags(problem, plan)) flags.push_back(std::move(word));
  std::vector<std::string> for_shell = flags;
  std::ranges::replace(for_shell, layout, "'" + layout + "'");
  return {join(for_shell, " ") + "\n", {{"layout", layout}, {"flags", flags}}};
}

constexpr std::array targets{Target{"megatron", megatron_rules, write_megatron},
                             Target{"mindformers", mindformers_rules, write_mindformers}};

}  // namespace

KindRule only_kind(Recompute only) {
  return [only](int /*position*/, Recompute /*before*/, Recompute kind) { return kind == only; };
}

const Target& target_named(const Data& name) { return export_target(targets, name); }

}  // namespace shardwright::pipeline
