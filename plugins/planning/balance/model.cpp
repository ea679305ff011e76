// balance MODEL --gpu G: the layers' times and sizes are estimated.
#include <fmt/format.h>

#include <shardwright/checked.hpp>

#include "balance/parts.hpp"
#include "cost/balancing.hpp"
#include "cost/coverage.hpp"
#include "estimate/parts.hpp"

namespace shardwright {

Layers estimate_layers(const Session& session) {
  using namespace cost;
  session.refuse_settings({"balance.average", "balance.twice_forward"}, "balancing a model");
  Data settings = session.settings();
  const Data& own = session.settings()["balance"];
  if (own.has("layers")) settings.set("model", own["layers"]);
  const ParallelConfig layout = layout_from(constraints_of(settings));
  const std::int64_t sequences = layout.dp * layout.micro_batch;
  const Session with_model = session.with(settings);
  TrainingJob job(with_model, default_trainer,
                  checked_multiply(sequences, own.integer("micro_batches", 4 * layout.pp)));
  const Data& global_batch = settings["training"]["global_batch"];
  require_trainable(layout, job.training, global_batch.origin());
  const std::int64_t batches = layout.micro_batches(job.training.global_batch);
  if (own.integer("micro_batches", batches) != batches) {
    throw Error(fmt::format("a global batch of {} makes {} micro-batches", job.training.global_batch, batches),
                {.where = own["micro_batches"].origin(), .works = "only one of --global-batch and --micro-batches"});
  }
  const bool keeps_kind = settings["training"].has("recompute");
  pipeline::Problem problem =
      problem_for(job.estimator, layout, job.training, keeps_kind ? std::vector{layout.recompute} : estimated_kinds);
  const Data run{{"stages", layout.pp},
                 {"micro_batches", batches},
                 {"memory_limit", problem.limit_mb},
                 {"constant_memory", problem.constant_mb}};
  return {title_of(job, layout.gpus()), std::move(problem), run,
          accuracy_of(job.trainer, traits_of(layout, job.training, job.estimator.model()))};
}

}  // namespace shardwright
