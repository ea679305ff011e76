// The commands balance, estimate and search, with their options; and the page of `plan --report`.
#include <algorithm>
#include <shardwright/open_model.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/stage_plan.hpp>

#include "commands.hpp"
#include "pipeline/files/plan_file.hpp"
#include "report/sections.hpp"

namespace shardwright {
namespace {

using Keys = std::vector<std::string>;

Keys operator+(Keys a, const Keys& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

const std::vector<Option>& own_options() {
  using enum OptionType;
  static const std::vector<Option> all{
      {"balance.layers", "LAYERS", model, "", "a JSON file with each layer's time and memory; with --gpu, a model"},
      {"balance.micro_batches", "--micro-batches", count, "N", "micro-batches in a step"},
      {"balance.memory", "--memory", other, "SIZE", "the limit for each stage: a number of MB, or such as 80GB"},
      {"balance.constant_memory", "--constant-memory", other, "SIZE", "what each stage holds besides its layers"},
      {"balance.schedule", "--schedule", text, "NAME", "one that `plugins` lists (default: 1f1b, or interleaved)"},
      {"balance.effort", "--effort", count, "N", "search N times as long (default: 1)"},
      {"balance.export", "--export", text, "TARGET",
       "keep to what megatron, mindformers or torchtitan runs; or toml, for split"},
      {"balance.score", "--score", path, "FILE", "show your own plan beside ours: MindFormers YAML, or plan JSON"},
      {"balance.svg", "--svg", output, "FILE", "draw the timeline, and memory over time"},
      {"balance.average", "--average", paths, "FILE", "another profile of the same layers; may be repeated"},
      {"balance.twice_forward", "--twice-forward", flag, "", "take a plain backward as two forwards, as SAPP does"},
      {"balance.calibrate", "--calibrate", path, "FILE", "instead, fit layer sizes to this YAML of dry-run peaks"},
      {"cluster.gpu", "--gpu", model, "GPU", "A100-40GB, A100-80GB, H100-80GB, H200, B200, or a TOML file"},
      {"cluster.gpus", "--gpus", count, "N", "GPUs in all: tp × pp × dp × cp"},
      {"cluster.memory", "--memory", other, "SIZE", "what each GPU has, if not what its file says: such as 72GiB"},
      {"training.stack", "--stack", model, "STACK", "the trainer's profile, by name or file (default: megatron)"},
      {"training.global_batch", "--global-batch", count, "N", "sequences in a step"},
      {"training.micro_batch", "--micro-batch", count, "N", "sequences in a micro-batch"},
      {"training.zero", "--zero", other, "STAGE",
       "0 to 3: over dp, cut nothing, the optimizer, gradients too, weights too"},
      {"training.recompute", "--recompute", text, "KIND", "none, selective or full"},
      {"training.precision", "--precision", text, "TYPE",
       "bf16 (the default) or fp8: of products, or of a served cache"},
      {"training.attention", "--attention", text, "KERNEL", "fused (the default), or plain, which stores the scores"},
      {"estimate.serve", "--serve", flag, "", "instead, weights and KV cache on each rank, and the tokens that fit"},
      {"estimate.table", "--table", path, "FILE", "instead, estimate each run of this CSV"},
      {"estimate.calibrate", "--calibrate", path, "FILE",
       "instead, fit a stack's profile to this CSV of measured runs"},
      {"search.top", "--top", count, "N", "layouts to list (default: 10)"},
      {"search.export", "--export", text, "TARGET",
       "keep to what megatron, mindformers or torchtitan runs; or toml, for split"},
  };
  return all;
}

Keys keys_below(const std::string& table) {
  Keys keys;
  for (const Option& option : own_options()) {
    if (option.key.starts_with(table + '.')) keys.push_back(option.key);
  }
  return keys;
}

/// `keys` are the plugin's own and the host's, mixed.
Usage usage_of(const char* summary, Keys examples, const Keys& keys) {
  Usage usage{summary, std::move(examples)};
  for (const std::string& key : keys) {
    const auto own = std::ranges::find(own_options(), key, &Option::key);
    own != own_options().end() ? usage.options.push_back(*own) : usage.takes.push_back(key);
  }
  return usage;
}

class PlanningCommand final : public Command {
 public:
  PlanningCommand(Result (*work)(const Session&), Usage usage) : work_(work), usage_(std::move(usage)) {}

  Usage usage() const override { return usage_; }
  Result run(const Session& session) const override { return work_(session); }

 private:
  Result (*work_)(const Session&);
  Usage usage_;
};

class BalanceResults final : public StagePlanReader {
 public:
  Data apply(const Registry& registry, const Data& settings) const override {
    return pipeline::with_stage_plan(settings, registry);
  }
};

class PlanReport final : public Report {
 public:
  std::string page(const std::string& title, const Data& result) const override {
    return report::plan_page(title, result);
  }
};

}  // namespace

std::vector<std::string> training_keys() {
  return {"cluster.gpu",
          "cluster.gpus",
          "seq",
          "training.global_batch",
          "training.micro_batch",
          "mesh.tp",
          "mesh.dp",
          "mesh.fsdp",
          "mesh.cp",
          "mesh.ep",
          "sequence_parallel",
          "training.zero",
          "training.recompute",
          "training.precision",
          "training.attention",
          "training.stack",
          "family"};
}

}  // namespace shardwright

SHARDWRIGHT_PLUGIN("planning", registry) {
  using namespace shardwright;
  const Keys model{"model", "base", "state"};
  const Keys training = Keys{"mesh.pp", "mesh.vpp"} + training_keys();
  const Keys reporting{"report", "output.path", "output.force"};
  registry.add<PlanningCommand>(
      "balance", balance_command,
      usage_of(
          "Choose each pipeline stage's layers, and which of them to recompute",
          Keys{
              "balance configs/balance-layers.json --pp 4 --vpp 2 --micro-batches 8 --memory 40GB -o plan.json",
              "balance configs/balance-layers.json --pp 4 --micro-batches 8 --memory 58GiB --score train.yaml --export "
              "mindformers --svg step.svg",
              "balance meta-llama/Llama-3.1-70B --gpu H100-80GB --tp 8 --pp 4 --seq 8k --micro-batches 16",
              "balance --calibrate dry-runs.yaml -o layers.json"},
          keys_below("balance") + training + reporting));
  registry.add<PlanningCommand>(
      "estimate", estimate_command,
      usage_of(
          "Say whether a layout fits, and how long a training step takes",
          Keys{"estimate meta-llama/Llama-3.1-70B --gpu H100-80GB --gpus 64 --tp 8 --pp 4 --seq 8k --global-batch 128 "
               "--sequence-parallel",
               "estimate meta-llama/Llama-3.1-70B --serve --gpu H200 --tp 2",
               "estimate --calibrate runs.csv -o ours.toml"},
          model + training + Keys{"pipeline.layers", "pipeline.plan", "cluster.memory"} + keys_below("estimate") +
              reporting));
  registry.add<PlanningCommand>(
      "search", search_command,
      usage_of(
          "List the layouts that fit, fastest first; a layout flag pins that choice",
          Keys{"search meta-llama/Llama-3.1-70B --gpu H100-80GB --gpus 64 --seq 8192 --global-batch 128",
               "search config.json --gpu B200 --gpus 16 --seq 32k --global-batch 32 --export torchtitan -o train.toml"},
          model + training + Keys{"cluster.memory"} + keys_below("search") + reporting));
  registry.add<PlanReport>("plan");
  registry.add<BalanceResults>(default_extension);
}
