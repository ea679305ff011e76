// The fastest layouts that fit.
#pragma once

#include <optional>
#include <shardwright/work.hpp>

#include "cost/config_space.hpp"

namespace shardwright::cost {

struct Candidate {
  Case placed;
  Cells cells;
  /// Simulated.
  Estimate estimate;
};

struct Ranking {
  /// Fastest first, with the best layout of each mesh. A tight one does not hide the best that is not.
  std::vector<Candidate> fitting;
  /// If none fits: the one that needs the least memory. Empty too if no layout is valid.
  std::optional<Candidate> nearest_miss;
  std::int64_t estimated = 0;
  std::int64_t pruned = 0;
  std::int64_t simulated = 0;
};

Ranking rank_layouts(Estimator& estimator, const ConfigSpace& space, std::int64_t gpus, std::size_t top, Work& work);

/// The best that the balancer makes of the leaders, by moving blocks and recomputing only some. Empty unless that fits
/// and beats them all. It keeps to what the exporter can express.
std::optional<Candidate> balance_leaders(Estimator& estimator, const ConfigSpace& space, const Ranking& ranking,
                                         const Exporter& exporter, Work& work);

/// A count of GPUs that is within one node, or a whole number of nodes.
inline constexpr std::int64_t max_advised_gpus = 1 << 16;
/// A layout that fits on as few GPUs as any does, with all constraints but that count kept.
std::optional<ParallelConfig> on_fewest_gpus(Estimator& estimator, ConfigSpace space, Work& work);

}  // namespace shardwright::cost
