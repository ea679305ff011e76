#include "estimate/launch.hpp"

namespace shardwright {
namespace {
using namespace cost;

TrainingRun run_of(const ParallelConfig& layout, const Training& training, const Workload& workload) {
  const auto has_experts = [](const Segment& one) { return one.expert_parameters > 0; };
  return {.config = layout,
          .seq = training.seq,
          .global_batch = training.global_batch,
          .fp8 = training.fp8,
          .plain_attention = training.plain_attention,
          .cuts_evenly = workload.is_even,
          .repeats_heads = workload.repeats_units,
          .has_experts = std::ranges::any_of(workload.segments, has_experts),
          .has_ties = workload.tied_parameters != 0,
          .overlaps_tp = training.profile.tp_hidden > 0,
          .overlaps_gradients = training.profile.dp_hidden > 0,
          .overlaps_gathers = training.profile.gather_hidden > 0,
          .compiles = training.profile.fuses_pointwise > 0};
}

/// Its paths are absolute, so that it can be saved anywhere.
Data split_job(const Session& session, const TrainingJob& job, const Candidate& candidate) {
  const Data& settings = session.settings();
  const ParallelConfig& layout = candidate.placed.layout;
  const Data& model = settings["model"];
  const bool is_path = exists(typed_location(session.registry(), model.text("name"), model.text("base")));
  Data plugins;
  for (const std::string& path : settings["plugins"]["paths"].as_texts())
    plugins.push(std::filesystem::absolute(path).string());
  const Data cut = cut_settings(layout, session.registry(), settings["patterns"]);
  Data mesh{{"tp", layout.tp}, {"pp", layout.pp}, {"vpp", layout.vpp}, {"ep", cut["mesh"]["ep"]}};
  if (layout.zero == 3) mesh.set("fsdp", std::max(1L, layout.dp * layout.cp / layout.replicas / layout.ep_over_dp()));
  return {{"model", is_path ? absolute(job.input->path()).string() : model.text("name")},
          {"family", settings["family"]},
          {"steps", std::vector<std::string>{"split"}},
          {"sequence_parallel", layout.sequence_parallel},
          {"rule", settings["rule"]},
          {"mutator", settings["mutator"]},
          {"plugins", {{"paths", std::move(plugins)}, {"load", settings["plugins"]["load"]}}},
          {"mesh", std::move(mesh)},
          {"pipeline", {{"layers", sizes_of(candidate.cells)}}},
          {"patterns", cut["patterns"]},
          {"strategy", settings["strategy"]},
          {"output", {{"path", "shards"}}}};
}

}  // namespace

ConfigFilter runnable_by(const Exporter& exporter) {
  return [&exporter](const ParallelConfig& layout, const Training& training, const Workload& workload) {
    return exporter.can_run(run_of(layout, training, workload));
  };
}

Launch launch_of(const Session& session, const TrainingJob& job, const Candidate& candidate) {
  const ParallelConfig& layout = candidate.placed.layout;
  const PipelineShape shape{layout.pp, layout.vpp, layout.micro_batches(job.training.global_batch)};
  Pipeline stages{pipeline::usual_schedule(shape), shape};
  for (const pipeline::CellKinds& cell : candidate.cells) stages.layers += std::ssize(cell);
  return {std::move(stages), candidate.cells, run_of(layout, job.training, *candidate.placed.workload),
          split_job(session, job, candidate)};
}

}  // namespace shardwright
