#include "cost/launchers.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>

#include "base/text.hpp"
#include "base/toml_text.hpp"
#include "cost/balancing.hpp"
#include "cost/stack.hpp"
#include "pipeline/files/mindformers.hpp"
#include "pipeline/files/targets.hpp"

namespace shardwright::cost {
namespace {

using pipeline::KindRule;
using pipeline::Problem;
using pipeline::TaskGraph;

bool has_experts(const Workload& workload) {
  return std::ranges::any_of(workload.segments, [](const Segment& one) { return one.expert_parameters > 0; });
}

/// What all three trainers insist on.
bool is_regular(const Layout& layout, const Training& training, const Workload& workload) {
  return workload.is_even && !workload.repeats_units &&
         (layout.vpp == 1 || layout.micro_batches(training) % layout.pp == 0) &&
         (layout.cp == 1 || (!training.plain_attention && training.seq % (2 * layout.cp) == 0)) &&
         (!layout.sequence_parallel || training.seq % (layout.tp * layout.cp) == 0) &&
         (layout.tp == 1 || layout.sequence_parallel || !has_experts(workload));
}

std::pair<Problem, pipeline::StagePlan> plan_of(const Launch& launch) {
  Problem problem = problem_for(launch.estimator, launch.candidate.placed.layout, launch.training, estimated_kinds);
  pipeline::StagePlan plan = plan_from(problem, launch.candidate.cells);
  return {std::move(problem), std::move(plan)};
}

bool megatron_allows(const Layout& layout, const Training& training, const Workload& workload) {
  return is_regular(layout, training, workload) && layout.replicas == 1 && (layout.zero < 2 || layout.pp == 1);
}

std::vector<KindRule> megatron_rules(const Problem& problem, const TaskGraph& graph) {
  return pipeline::target_named("megatron").rules(problem, graph);
}

std::string write_megatron(const Launch& launch) {
  const Layout& layout = launch.candidate.placed.layout;
  const Training& training = launch.training;
  const Habits& habits = training.habits;
  std::vector<std::string> flags;
  const auto add = [&](bool is_wanted, const std::string& words) {
    if (is_wanted) flags.push_back(words);
  };
  add(true, fmt::format("--tensor-model-parallel-size {}", layout.tp));
  add(layout.sequence_parallel, "--sequence-parallel");
  add(layout.sequence_parallel && habits.tp_hidden > 0, "--tp-comm-overlap");
  add(layout.cp > 1, fmt::format("--context-parallel-size {}", layout.cp));
  add(layout.ep > 1,
      fmt::format("--expert-model-parallel-size {} --expert-tensor-parallel-size {}", layout.ep, layout.expert_tp()));
  const auto [problem, plan] = plan_of(launch);
  const pipeline::Export stages =
      pipeline::target_named("megatron").write(problem, launch.estimator.short_graph(layout, training), plan);
  // One stage needs no layout.
  const std::size_t start = layout.pp > 1 ? 0 : std::min(stages.text.find("--recompute"), stages.text.size() - 1);
  add(start + 1 < stages.text.size(), stages.text.substr(start, stages.text.size() - 1 - start));
  add(true, fmt::format("--seq-length {} --micro-batch-size {} --global-batch-size {} --bf16", training.seq,
                        layout.micro_batch, training.global_batch));
  add(training.fp8, "--fp8-format hybrid");
  add(training.plain_attention, "--attention-backend unfused");
  add(layout.zero > 0, "--use-distributed-optimizer");
  add(layout.zero > 1,
      fmt::format("--use-megatron-fsdp --data-parallel-sharding-strategy {} --ckpt-format fsdp_dtensor",
                  layout.zero == 2 ? "optim_grads" : "optim_grads_params"));
  const bool overlaps = layout.dp * layout.cp > 1 && habits.dp_hidden > 0;
  add(overlaps, "--overlap-grad-reduce");
  add(overlaps && layout.zero > 0 && habits.gather_hidden > 0, "--overlap-param-gather");
  return join(flags, " ") + "\n";
}

bool mindformers_allows(const Layout& layout, const Training& training, const Workload& workload) {
  return is_regular(layout, training, workload) && !training.fp8 && layout.zero < 2 && layout.replicas == 1 &&
         layout.micro_batches(training) >= layout.pp && layout.ep <= layout.dp;
}

std::vector<KindRule> mindformers_rules(const Problem& problem, const TaskGraph& graph) {
  return pipeline::target_named("mindformers").rules(problem, graph);
}

std::string write_mindformers(const Launch& launch) {
  const Layout& layout = launch.candidate.placed.layout;
  const std::int64_t batches = launch.training.global_batch / layout.dp / layout.micro_batch;
  const pipeline::StagePlan plan = plan_of(launch).second;
  const Data keys = pipeline::mindformers::keys_for(plan.kinds_by_cell(), layout.pp);
  const auto line = [&](const char* key) { return pipeline::mindformers::yaml_line(keys, key); };
  std::string text = fmt::format("runner_config:\n  batch_size: {}\n  gradient_accumulation_steps: {}\n",
                                 layout.micro_batch, layout.pp > 1 ? 1 : batches);
  text += fmt::format(
      "parallel_config:\n  data_parallel: {}\n  model_parallel: {}\n  pipeline_stage: {}\n  context_parallel: {}\n"
      "  expert_parallel: {}\n  micro_batch_num: {}\n  use_seq_parallel: {}\n",
      layout.dp, layout.tp, layout.pp, layout.cp, layout.ep, layout.pp > 1 ? batches : 1, layout.sequence_parallel);
  text += fmt::format("parallel:\n  enable_parallel_optimizer: {}\n", layout.zero > 0);
  if (layout.vpp > 1) text += "  pipeline_config:\n    pipeline_interleave: true\n    pipeline_scheduler: 1f1b\n";
  text += fmt::format(
      "model:\n  model_config:\n    seq_length: {}\n    use_flash_attention: {}\n    pp_interleave_num: {}\n    {}",
      launch.training.seq, !launch.training.plain_attention, layout.vpp, line("offset"));
  return text + "recompute_config:\n  " + line("recompute") + "  " + line("select_recompute");
}

bool torchtitan_allows(const Layout& layout, const Training& training, const Workload& workload) {
  const bool only_replicates = layout.zero == 0 && layout.gpus() == layout.dp && layout.ep == 1;
  return is_regular(layout, training, workload) && !training.plain_attention && (layout.zero > 1 || only_replicates) &&
         layout.sequence_parallel == (layout.tp > 1) && training.seq % (2 * layout.tp * layout.cp) == 0 &&
         (layout.expert_tp() == 1 || layout.expert_tp() == layout.tp) &&
         layout.dp / layout.replicas % layout.ep_over_dp() == 0 &&
         (layout.pp == 1 || (workload.tied_parameters == 0 && layout.micro_batches(training) >= layout.pp));
}

std::vector<KindRule> one_kind_throughout(const Problem& /*problem*/, const TaskGraph& /*graph*/) {
  std::vector<KindRule> rules;
  for (const Recompute only : estimated_kinds) rules.push_back(pipeline::only_kind(only));
  return rules;
}

/// torchtitan's own names for the modules of each cell.
Data model_parts(const Cells& cells) {
  std::vector<std::vector<std::string>> parts(cells.size());
  parts.front().emplace_back("tok_embeddings");
  std::size_t layer = 0;
  for (std::size_t k = 0; k < cells.size(); ++k) {
    for (std::size_t i = 0; i < cells[k].size(); ++i) parts[k].push_back(fmt::format("layers.{}", layer++));
  }
  parts.back().insert(parts.back().end(), {"norm", "output"});
  return parts;
}

std::string write_torchtitan(const Launch& launch) {
  const Layout& layout = launch.candidate.placed.layout;
  const Training& training = launch.training;
  const std::int64_t replicas = layout.zero == 0 ? layout.dp : layout.replicas;
  Data parallelism{{"data_parallel_replicate_degree", replicas},
                   {"data_parallel_shard_degree", layout.dp / replicas},
                   {"fsdp_reshard_after_forward", layout.zero == 2 ? "never" : "default"},
                   {"tensor_parallel_degree", layout.tp},
                   {"context_parallel_degree", layout.cp},
                   {"expert_parallel_degree", layout.ep},
                   {"expert_tensor_parallel_degree", layout.ep > 1 ? layout.expert_tp() : 1},
                   {"pipeline_parallel_degree", layout.pp}};
  if (layout.pp > 1) {
    parallelism.set("pipeline_parallel_schedule", layout.vpp > 1 ? "Interleaved1F1B" : "1F1B");
    parallelism.set("pipeline_parallel_microbatch_size", layout.micro_batch);
    parallelism.set("module_fqns_per_model_part", model_parts(launch.candidate.cells));
  }
  const Recompute kind = std::ranges::max(launch.candidate.cells, {}, &pipeline::CellKinds::size).front();
  Data settings{{"training",
                 {{"seq_len", training.seq},
                  {"local_batch_size", layout.pp > 1 ? training.global_batch / layout.dp : layout.micro_batch},
                  {"global_batch_size", training.global_batch}}},
                {"parallelism", std::move(parallelism)},
                {"activation_checkpoint",
                 {{"mode", word_for(kind)}, {"selective_ac_option", kind == Recompute::select ? Data("op") : Data()}}},
                {"compile", {{"enable", training.habits.fuses_pointwise > 0}}}};
  if (training.fp8) settings.set("model", {{"converters", std::vector<std::string>{"quantize.linear.float8"}}});
  return toml_text(settings, TableStyle::headings);
}

bool any_layout(const Layout& /*layout*/, const Training& /*training*/, const Workload& /*workload*/) { return true; }

std::string write_job(const Launch& launch) {
  const Layout& layout = launch.candidate.placed.layout;
  const Data cut = cut_settings(layout, launch.registry, launch.job["patterns"]);
  Data mesh{{"tp", layout.tp}, {"pp", layout.pp}, {"vpp", layout.vpp}, {"ep", cut["mesh"]["ep"]}};
  if (layout.zero == 3) mesh.set("fsdp", std::max(1L, layout.dp * layout.cp / layout.replicas / layout.ep_over_dp()));
  return toml_text({{"model", launch.job["model"]},
                    {"family", launch.job["family"]},
                    {"steps", std::vector<std::string>{"split"}},
                    {"sequence_parallel", layout.sequence_parallel},
                    {"rule", launch.job["rule"]},
                    {"mutator", launch.job["mutator"]},
                    {"plugins", launch.job["plugins"]},
                    {"mesh", std::move(mesh)},
                    {"pipeline", {{"layers", sizes_of(launch.candidate.cells)}}},
                    {"patterns", cut["patterns"]},
                    {"output", {{"path", "shards"}}}},
                   TableStyle::headings);
}

constexpr std::array launchers{
    Launcher{"megatron", default_stack, megatron_allows, megatron_rules, write_megatron},
    Launcher{"mindformers", default_stack, mindformers_allows, mindformers_rules, write_mindformers},
    Launcher{"torchtitan", "torchtitan+compile", torchtitan_allows, one_kind_throughout, write_torchtitan},
    Launcher{"toml", default_stack, any_layout, nullptr, write_job}};

}  // namespace

const Launcher& launcher_named(const Data& name) { return pipeline::export_target(launchers, name); }

}  // namespace shardwright::cost
