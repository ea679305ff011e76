// The sides of a transfer that need the host's plugins.
#include "job/sides.hpp"

#include "api/cpp/disk_errors.hpp"
#include "api/cpp/standing_job.hpp"
#include "checkpoint/dropping.hpp"

namespace shardwright {

TransferSide side_of(const Host& host, const Job& job) try {
  StandingJob standing(host, job.settings(host));
  Input input(standing.context, "model", {.compare_replicas = false});
  return side_to_write(standing.context, input);
} catch (const std::filesystem::filesystem_error& problem) {
  throw as_error(problem);
}

TransferSide side_of(const Host& host, const Job& job, const TransferSide& model) {
  StandingJob standing(host, job.settings(host));
  StateDict state = state_of(model);
  drop_tensors(state, standing.settings["drop"].as_texts());
  Input input(standing.context, "the model", std::move(state));
  return side_to_write(standing.context, input);
}

TransferSide arranged(const Host& host, TransferSide side) {
  StandingJob standing(host, Job().settings(host));
  const Input input(standing.context, "the model", state_of(side));
  return with_patches(standing.context, input, std::move(side));
}

}  // namespace shardwright
