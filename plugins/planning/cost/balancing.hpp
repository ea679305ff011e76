// Handing a layout to the pipeline balancer, and taking its plan back.
#pragma once

#include "cost/estimator.hpp"
#include "pipeline/solver.hpp"

namespace shardwright::cost {

/// The profile of layers that a user would otherwise have to measure, in seconds and MiB. A body is a run of blocks of
/// one sort, and offers `kinds`. The limit leaves the plan short of tight.
pipeline::Problem problem_for(Estimator& estimator, const ParallelConfig& layout, const Training& training,
                              const std::vector<Recompute>& kinds);

inline const std::vector<Recompute> estimated_kinds{Recompute::none, Recompute::select, Recompute::full};

}  // namespace shardwright::cost
