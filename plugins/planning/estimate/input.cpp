// From a job's settings to what is estimated.
#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "cost/shipped.hpp"
#include "estimate/parts.hpp"

namespace shardwright {
namespace {
using namespace cost;

Training training_of(const Data& settings, const Trainer& trainer, const Data& global_batch) {
  const Data& own = settings["training"];
  Gpu gpu = gpu_of(settings);
  const TrainerProfile profile = trainer.profile(trainer.variants(gpu.name));
  return training_from(std::move(gpu), profile, settings.has("seq") ? settings["seq"] : Data(default_seq),
                       own.has("global_batch") ? own["global_batch"] : global_batch, own["precision"],
                       own["attention"]);
}

TracedModel traced(const Session& session, const OpenModel& input) {
  require_estimable(input);
  return {session.registry(), language_config(session.registry(), input.config()), input.family(), session.settings()};
}

}  // namespace

void require_estimable(const OpenModel& input) {
  const Data config = input.config();
  if (!config.is_null() && !input.family().empty()) return;
  throw Error(
      fmt::format("cannot estimate {}", input.label()),
      {.cause = config.is_null() ? "it has no config.json"
                                 : fmt::format("no family says what a {} computes", config["model_type"].json()),
       .works = "a whole model's config.json, and --family with one of the families that `plugins` lists"});
}

Gpu gpu_of(const Data& settings) {
  const Data& cluster = settings["cluster"];
  const Data& name = cluster["gpu"];
  if (name.is_null()) throw Error("no GPU is given", {.works = "--gpu with one of " + join(gpu_shelf.names())});
  Gpu gpu = read_gpu(gpu_shelf.locate(name.text("name"), name.text("base"), name.origin()));
  if (const Data& memory = cluster["memory"]; !memory.is_null()) {
    gpu.memory_bytes = static_cast<double>(parse_bytes(memory));
    if (gpu.memory_bytes < mib)
      throw Error(fmt::format("{} is no GPU's memory", human_bytes(parse_bytes(memory))),
                  {.where = memory.origin(), .works = "a size with its unit, such as 80GB or 80GiB"});
  }
  return gpu;
}

Trainer trainer_of(const Data& settings, const char* otherwise) {
  const Data& name = settings["training"]["stack"];
  return {name.text("name", otherwise), name.text("base"), name.origin()};
}

Constraints constraints_of(const Data& settings) {
  const Data& mesh = settings["mesh"];
  mesh.allow_only({"tp", "pp", "vpp", "dp", "fsdp", "cp", "ep"});
  const Data& training = settings["training"];
  return {.gpus = settings["cluster"]["gpus"],
          .tp = mesh["tp"],
          .pp = mesh["pp"],
          .vpp = mesh["vpp"],
          .dp = mesh["dp"],
          .fsdp = mesh["fsdp"],
          .cp = mesh["cp"],
          .ep = mesh["ep"],
          .sequence_parallel = settings["sequence_parallel"],
          .zero = training["zero"],
          .micro_batch = training["micro_batch"],
          .recompute = training["recompute"]};
}

Data settings_for(const Session& session, const ParallelConfig& layout) {
  const Data cut = cut_settings(layout, session.registry(), session.settings()["patterns"]);
  Data settings = session.settings();
  settings.set("patterns", cut["patterns"]);
  Data& mesh = settings.set("mesh", cut["mesh"]);
  mesh.set("pp", layout.pp);
  mesh.set("vpp", layout.vpp);
  return settings;
}

TrainingJob::TrainingJob(const Session& session, const char* usual_trainer, const Data& global_batch)
    : input(session.open_model()),
      trainer(trainer_of(session.settings(), usual_trainer)),
      training(training_of(session.settings(), trainer, global_batch)),
      schedules(session.registry()),
      estimator(traced(session, *input), schedules) {}

}  // namespace shardwright
