// torchtitan's TOML.
#include <fmt/format.h>

#include <algorithm>
#include <shardwright/error.hpp>
#include <shardwright/toml.hpp>

#include "exporters.hpp"

namespace shardwright::exporters {
namespace {

/// torchtitan's own names for the modules of each cell.
Data model_parts(const Launch& launch) {
  std::vector<std::vector<std::string>> parts(launch.cells.size());
  parts.front().emplace_back("tok_embeddings");
  std::size_t layer = 0;
  for (std::size_t k = 0; k < parts.size(); ++k) {
    for (std::size_t i = 0; i < launch.cells[k].size(); ++i) parts[k].push_back(fmt::format("layers.{}", layer++));
  }
  parts.back().insert(parts.back().end(), {"norm", "output"});
  return parts;
}

Data degrees_of(const ParallelConfig& config) {
  const std::int64_t replicas = config.zero == 0 ? config.dp : config.replicas;
  return {{"data_parallel_replicate_degree", replicas},
          {"data_parallel_shard_degree", config.dp / replicas},
          {"fsdp_reshard_after_forward", config.zero == 2 ? "never" : "default"},
          {"tensor_parallel_degree", config.tp},
          {"context_parallel_degree", config.cp},
          {"expert_parallel_degree", config.ep},
          {"expert_tensor_parallel_degree", config.ep > 1 ? config.expert_tp() : 1}};
}

Data parallelism_of(const Launch& launch) {
  const PipelineShape& shape = launch.pipeline.shape;
  Data keys = launch.run ? degrees_of(launch.run->config) : Data();
  keys.set("pipeline_parallel_degree", shape.stages);
  if (shape.stages == 1) return keys;
  keys.set("pipeline_parallel_schedule", shape.chunks > 1 ? "Interleaved1F1B" : "1F1B");
  if (launch.run) keys.set("pipeline_parallel_microbatch_size", launch.run->config.micro_batch);
  keys.set("module_fqns_per_model_part", model_parts(launch));
  return keys;
}

Data checkpointing_of(const Launch& launch) {
  const Recompute kind = std::ranges::max(launch.cells, {}, &std::vector<Recompute>::size).front();
  if (kind != Recompute::select) return {{"mode", name_of(kind)}};
  return {{"mode", "selective"}, {"selective_ac_option", "op"}};
}

class Torchtitan final : public Exporter {
 public:
  std::string profile() const override { return "torchtitan+compile"; }

  bool can_run(const TrainingRun& run) const override {
    const ParallelConfig& config = run.config;
    const bool only_replicates = config.zero == 0 && config.gpus() == config.dp && config.ep == 1;
    return is_regular(run) && !run.plain_attention && (config.zero > 1 || only_replicates) &&
           config.sequence_parallel == (config.tp > 1) && run.seq % (2 * config.tp * config.cp) == 0 &&
           (config.expert_tp() == 1 || config.expert_tp() == config.tp) &&
           config.dp / config.replicas % config.ep_over_dp() == 0 &&
           (config.pp == 1 || (!run.has_ties && run.micro_batches() >= config.pp));
  }

  std::vector<RecomputeRule> recompute_rules(const Pipeline& pipeline) const override {
    require_schedule("torchtitan", pipeline, {"1f1b", "interleaved"});
    const auto [stages, chunks, batches] = pipeline.shape;
    if (batches < stages || (chunks > 1 && batches % stages != 0)) {
      throw Error(
          fmt::format("torchtitan cannot run {} micro-batches on {} stages in this order", batches, stages),
          {.works = fmt::format("a multiple of pp: --micro-batches {}", std::max(stages, batches - batches % stages))});
    }
    return {throughout(Recompute::none), throughout(Recompute::select), throughout(Recompute::full)};
  }

  Export write(const Launch& launch) const override {
    const std::optional<TrainingRun>& run = launch.run;
    Data settings;
    if (run) {
      const ParallelConfig& config = run->config;
      settings.set("training",
                   {{"seq_len", run->seq},
                    {"local_batch_size", config.pp > 1 ? run->global_batch / config.dp : config.micro_batch},
                    {"global_batch_size", run->global_batch}});
    }
    settings.set("parallelism", parallelism_of(launch));
    settings.set("activation_checkpoint", checkpointing_of(launch));
    if (run) settings.set("compile", {{"enable", run->compiles}});
    if (run && run->fp8) settings.set("model", {{"converters", std::vector<std::string>{"quantize.linear.float8"}}});
    return {toml_text(settings, TableStyle::headings), settings};
  }
};

}  // namespace

void add_torchtitan(Registry& registry) { registry.add<Torchtitan>("torchtitan"); }

}  // namespace shardwright::exporters
