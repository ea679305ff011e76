#include "exporters.hpp"

#include <fmt/format.h>

#include <shardwright/plugin.hpp>
#include <shardwright/text.hpp>

namespace shardwright::exporters {

bool is_regular(const TrainingRun& run) {
  const ParallelConfig& config = run.config;
  return run.cuts_evenly && !run.repeats_heads && (config.vpp == 1 || run.micro_batches() % config.pp == 0) &&
         (config.cp == 1 || (!run.plain_attention && run.seq % (2 * config.cp) == 0)) &&
         (!config.sequence_parallel || run.seq % (config.tp * config.cp) == 0) &&
         (config.tp == 1 || config.sequence_parallel || !run.has_experts);
}

void require_schedule(std::string_view trainer, const Pipeline& pipeline, const std::vector<std::string>& runs) {
  if (contains(runs, pipeline.schedule)) return;
  const std::int64_t chunks = std::max<std::int64_t>(2, pipeline.shape.chunks);
  std::vector<std::string> ways;
  for (const std::string& name : runs)
    ways.push_back(fmt::format("--schedule {} --vpp {}", name, name.starts_with("interleaved") ? chunks : 1));
  throw Error(fmt::format("a plan for `{}` cannot be exported to {}", pipeline.schedule, trainer),
              {.works = join(ways, ", or ")});
}

}  // namespace shardwright::exporters

SHARDWRIGHT_PLUGIN("exporters", registry) {
  using namespace shardwright::exporters;
  add_job_file(registry);
  add_megatron(registry);
  add_mindformers(registry);
  add_torchtitan(registry);
}
