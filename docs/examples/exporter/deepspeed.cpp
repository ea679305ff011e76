// Lets `search` export to plain DeepSpeed, which has ZeRO and no other parallelism.
#include <shardwright/exporter.hpp>
#include <shardwright/plugin.hpp>

using namespace shardwright;

class DeepSpeed final : public Exporter {
 public:
  bool can_run(const TrainingRun& run) const override {
    const ParallelConfig& config = run.config;
    // Recomputation is switched on in the model's code, which this file cannot do.
    return config.gpus() == config.dp && config.ep == 1 && config.replicas == 1 && !run.fp8 &&
           config.recompute == Recompute::none;
  }

  std::vector<RecomputeRule> recompute_rules(const Pipeline& pipeline) const override {
    if (pipeline.shape.stages > 1) throw Error("plain DeepSpeed has no pipeline", {.works = "--pp 1"});
    return {throughout(Recompute::none)};
  }

  Export write(const Launch& launch) const override {
    Data settings{{"gradient_accumulation_steps", launch.pipeline.shape.micro_batches}};
    if (launch.run) {
      settings.set("train_batch_size", launch.run->global_batch);
      settings.set("train_micro_batch_size_per_gpu", launch.run->config.micro_batch);
      settings.set("zero_optimization", {{"stage", launch.run->config.zero}});
      settings.set("bf16", {{"enabled", true}});
    }
    return {settings.json(2) + "\n", settings};
  }
};

SHARDWRIGHT_PLUGIN("deepspeed_export", registry) { registry.add<DeepSpeed>("deepspeed"); }
