// The sides of a transfer that need the host's plugins.
#include "job/sides.hpp"

#include "api/cpp/disk_errors.hpp"
#include "api/cpp/standing_job.hpp"
#include "checkpoint/dropping.hpp"
#include "storage/connections.hpp"

namespace shardwright {

TransferSide side_of(const Host& host, const Job& job) try {
  StandingJob standing(host, job.settings(host));
  TransferSide side;
  with_connections([&] {
    Input input(standing.context, "model", {.compare_replicas = false});
    side = side_to_write(standing.context, input);
  });
  return side;
} catch (const std::filesystem::filesystem_error& problem) {
  throw as_error(problem);
}

TransferSide side_of(const Host& host, const Job& job, const TransferSide& model) {
  StandingJob standing(host, job.settings(host));
  StateDict state = state_of(model);
  drop_tensors(state, standing.settings["drop"].as_texts());
  TransferSide side;
  with_connections([&] {
    Input input(standing.context, "the model", std::move(state));
    side = side_to_write(standing.context, input);
  });
  return side;
}

TransferSide arranged(const Host& host, TransferSide side) {
  StandingJob standing(host, Job().settings(host));
  const Input input(standing.context, "the model", state_of(side));
  return with_patches(standing.context, input, std::move(side));
}

}  // namespace shardwright
