// MindFormers' YAML.
#include <fmt/format.h>

#include <shardwright/error.hpp>

#include "exporters.hpp"
#include "mindformers_keys.hpp"

namespace shardwright::exporters {
namespace {

/// Each key covers a cell's first layers, so recomputation can only fall off along a cell.
bool falls_off(int /*position*/, Recompute before, Recompute kind) {
  return kind <= before && !(before == Recompute::comm && kind == Recompute::select);
}

std::string yaml_line(const Data& keys, std::string_view key) {
  std::vector<std::string> rows;
  for (const Data& row : keys[key].as_list()) rows.push_back(bracketed(row.as_ints()));
  return fmt::format("{}: [{}]\n", key, join(rows));
}

/// Up to the keys of the model's config.
std::string head_of(const TrainingRun& run) {
  const ParallelConfig& config = run.config;
  std::string text = fmt::format("runner_config:\n  batch_size: {}\n  gradient_accumulation_steps: {}\n",
                                 config.micro_batch, config.pp > 1 ? 1 : run.micro_batches());
  text += fmt::format(
      "parallel_config:\n  data_parallel: {}\n  model_parallel: {}\n  pipeline_stage: {}\n  context_parallel: {}\n"
      "  expert_parallel: {}\n  micro_batch_num: {}\n  use_seq_parallel: {}\n",
      config.dp, config.tp, config.pp, config.cp, config.ep, config.pp > 1 ? run.micro_batches() : 1,
      config.sequence_parallel);
  text += fmt::format("parallel:\n  enable_parallel_optimizer: {}\n", config.zero > 0);
  if (config.vpp > 1) text += "  pipeline_config:\n    pipeline_interleave: true\n    pipeline_scheduler: 1f1b\n";
  return text + fmt::format("model:\n  model_config:\n    seq_length: {}\n    use_flash_attention: {}\n", run.seq,
                            !run.plain_attention);
}

std::string head_of(const PipelineShape& shape) {
  return fmt::format("parallel_config:\n  pipeline_stage: {}\n  micro_batch_num: {}\nmodel:\n  model_config:\n",
                     shape.stages, shape.micro_batches);
}

class MindFormers final : public Exporter {
 public:
  bool can_run(const TrainingRun& run) const override {
    const ParallelConfig& config = run.config;
    return is_regular(run) && !run.fp8 && config.zero < 2 && config.replicas == 1 && run.micro_batches() >= config.pp &&
           config.ep <= config.dp;
  }

  std::vector<RecomputeRule> recompute_rules(const Pipeline& pipeline) const override {
    require_schedule("MindFormers", pipeline, {"1f1b", "interleaved", "interleaved_less_memory", "gpipe"});
    return {falls_off};
  }

  Export write(const Launch& launch) const override {
    for (const auto& cell : launch.cells) {
      const auto breaks_rule = [](Recompute before, Recompute kind) { return !falls_off(0, before, kind); };
      if (std::ranges::adjacent_find(cell, breaks_rule) != cell.end())
        throw Error("MindFormers cannot express this plan");
    }
    const PipelineShape& shape = launch.pipeline.shape;
    const Data keys = mindformers_keys(launch.cells, shape.stages);
    std::string text = launch.run ? head_of(*launch.run) : head_of(shape);
    text += fmt::format("    pp_interleave_num: {}\n    {}recompute_config:\n  {}  {}", shape.chunks,
                        yaml_line(keys, "offset"), yaml_line(keys, "recompute"), yaml_line(keys, "select_recompute"));
    // An estimate never chooses this kind.
    if (!launch.run) text += "  " + yaml_line(keys, "select_comm_recompute");
    return {text, keys};
  }
};

}  // namespace

void add_mindformers(Registry& registry) { registry.add<MindFormers>("mindformers"); }

}  // namespace shardwright::exporters
