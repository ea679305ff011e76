#include "cost/balancing.hpp"

#include <fmt/format.h>

namespace shardwright::cost {

pipeline::Problem problem_for(Estimator& estimator, const ParallelConfig& layout, const Training& training,
                              const std::vector<Recompute>& kinds) {
  const Workload& workload = estimator.model().workload(layout, training.seq);
  const Pricing pricing(training, layout);
  const double slack = 1 + training.profile.fragmentation;
  pipeline::Problem problem;
  problem.limit_mb = comfortable_share * training.gpu.memory_bytes / mib;

  double buffers = 0;
  double working = 0;
  std::size_t previous = 0;
  for (const std::size_t segment : estimator.model().blocks()) {
    if (std::exchange(previous, segment) == segment) {
      ++problem.bodies.back().layers;
      continue;
    }
    pipeline::Body& body = problem.bodies.emplace_back();
    body.name = fmt::format("blocks_from_{}", problem.layers());
    body.layers = 1;
    for (const Recompute kind : kinds) {
      const Price price = pricing.price(workload.segments[segment], kind, true);
      if (body.recompute.costs.empty()) body.forward_time = price.forward_s;
      body.parameter_mb = price.resident_bytes() / mib;
      // A body has one forward time, so what a kind changes in it goes to the backward pass.
      body.recompute.costs[kind] = {slack * price.activation_bytes / mib,
                                    price.forward_s + price.backward_s - body.forward_time};
      buffers = std::max(buffers, price.buffer_bytes);
      working = std::max(working, price.working_bytes);
    }
  }
  problem.constant_mb = (training.profile.context_gib * gib + slack * (buffers + working)) / mib;

  const Price head = pricing.price(workload.segments.front(), Recompute::none, false);
  const Price tail = pricing.price(workload.segments.back(), Recompute::none, false);
  const double tied = layout.pp == 1 ? pricing.price_of_state(workload.tied_parameters).resident_bytes() : 0;
  const double around_loss = tail.activation_bytes + tail.buffer_bytes + std::max(0.0, tail.logit_bytes - working);
  problem.head = {head.forward_s, head.backward_s, (head.resident_bytes() - tied) / mib};
  problem.tail = {tail.forward_s, tail.backward_s, (tail.resident_bytes() + slack * around_loss) / mib};
  return problem;
}

}  // namespace shardwright::cost
