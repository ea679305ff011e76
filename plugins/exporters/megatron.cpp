// Megatron-LM's flags.
#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "exporters.hpp"

namespace shardwright::exporters {
namespace {

using Words = std::vector<std::string>;

/// Megatron's interleaving takes micro-batches in equal groups. Only a single, longer group matches ours otherwise.
bool needs_one_group(const PipelineShape& shape) { return shape.chunks > 1 && shape.micro_batches % shape.stages != 0; }

std::string layout_of(const Launch& launch) {
  Words runs;
  for (const auto& cell : launch.cells)
    runs.push_back(cell.size() > 2 ? fmt::format("t*{}", cell.size()) : std::string(cell.size(), 't'));
  return "E" + join(runs, "|") + "L";
}

Words pipeline_flags(const Launch& launch) {
  const PipelineShape& shape = launch.pipeline.shape;
  Words flags{"--pipeline-model-parallel-size", std::to_string(shape.stages), "--pipeline-model-parallel-layout",
              layout_of(launch)};
  if (needs_one_group(shape)) {
    flags.insert(flags.end(),
                 {"--microbatch-group-size-per-virtual-pipeline-stage", std::to_string(shape.micro_batches)});
  }
  return flags;
}

Words recompute_flags(const Launch& launch) {
  const auto all_are = [&](Recompute kind) {
    return std::ranges::all_of(launch.cells,
                               [&](const auto& cell) { return std::ranges::count(cell, kind) == std::ssize(cell); });
  };
  if (all_are(Recompute::none)) return {};
  if (all_are(Recompute::select)) return {"--recompute-granularity", "selective"};
  std::int64_t n = 0;
  for (const auto& cell : launch.cells) n = std::max(n, std::ranges::count(cell, Recompute::full));
  for (const auto& cell : launch.cells) {
    for (std::int64_t i = 0; i < std::ssize(cell); ++i) {
      if (cell[i] != (i < n ? Recompute::full : Recompute::none)) throw Error("Megatron cannot express this plan");
    }
  }
  const bool uniform = all_are(Recompute::full);
  return {"--recompute-granularity", "full",
          "--recompute-method",      uniform ? "uniform" : "block",
          "--recompute-num-layers",  std::to_string(uniform ? 1 : n)};
}

/// `stages` are the flags of the pipeline and of recomputation.
std::string command_line(const TrainingRun& run, const Words& stages) {
  const ParallelConfig& config = run.config;
  Words flags;
  const auto add = [&](bool is_wanted, const std::string& words) {
    if (is_wanted) flags.push_back(words);
  };
  add(true, fmt::format("--tensor-model-parallel-size {}", config.tp));
  add(config.sequence_parallel, "--sequence-parallel");
  add(config.sequence_parallel && run.overlaps_tp, "--tp-comm-overlap");
  add(config.cp > 1, fmt::format("--context-parallel-size {}", config.cp));
  add(config.ep > 1,
      fmt::format("--expert-model-parallel-size {} --expert-tensor-parallel-size {}", config.ep, config.expert_tp()));
  add(!stages.empty(), join(stages, " "));
  add(true, fmt::format("--seq-length {} --micro-batch-size {} --global-batch-size {} --bf16", run.seq,
                        config.micro_batch, run.global_batch));
  add(run.fp8, "--fp8-format hybrid");
  add(run.plain_attention, "--attention-backend unfused");
  add(config.zero > 0, "--use-distributed-optimizer");
  add(config.zero > 1,
      fmt::format("--use-megatron-fsdp --data-parallel-sharding-strategy {} --ckpt-format fsdp_dtensor",
                  config.zero == 2 ? "optim_grads" : "optim_grads_params"));
  const bool overlaps = config.dp * config.cp > 1 && run.overlaps_gradients;
  add(overlaps, "--overlap-grad-reduce");
  add(overlaps && config.zero > 0 && run.overlaps_gathers, "--overlap-param-gather");
  return join(flags, " ");
}

class Megatron final : public Exporter {
 public:
  bool can_run(const TrainingRun& run) const override {
    return is_regular(run) && run.config.replicas == 1 && (run.config.zero < 2 || run.config.pp == 1);
  }

  /// Its flags hold for every cell: one kind throughout, or the first n layers in full.
  std::vector<RecomputeRule> recompute_rules(const Pipeline& pipeline) const override {
    require_schedule("Megatron", pipeline, {"1f1b", "interleaved"});
    const auto [stages, chunks, batches] = pipeline.shape;
    if (needs_one_group(pipeline.shape) && batches > 2 * stages) {
      throw Error(
          fmt::format("Megatron cannot interleave {} micro-batches on {} stages in this order", batches, stages),
          {.works = fmt::format("a multiple of pp: --micro-batches {}", batches - batches % stages)});
    }
    std::vector rules{throughout(Recompute::none), throughout(Recompute::select), throughout(Recompute::full)};
    // A larger n differs from `full` throughout only where a cell has more than twice its share of the layers.
    const std::int64_t most = std::min(pipeline.layers, 2 * pipeline.layers / (stages * chunks) + 2);
    for (int n = 1; n < most; n += 1 + n / 64) {
      rules.emplace_back([n](int position, Recompute /*before*/, Recompute kind) {
        return kind == (position < n ? Recompute::full : Recompute::none);
      });
    }
    return rules;
  }

  Export write(const Launch& launch) const override {
    // A run on one stage needs no layout.
    Words flags = launch.run && launch.run->config.pp == 1 ? Words() : pipeline_flags(launch);
    for (std::string& word : recompute_flags(launch)) flags.push_back(std::move(word));
    const std::string layout = layout_of(launch);
    Words for_shell = flags;
    std::ranges::replace(for_shell, layout, "'" + layout + "'");
    if (launch.run) return {command_line(*launch.run, for_shell) + "\n"};
    return {join(for_shell, " ") + "\n", {{"layout", layout}, {"flags", flags}}};
  }
};

}  // namespace

void add_megatron(Registry& registry) { registry.add<Megatron>("megatron"); }

}  // namespace shardwright::exporters
