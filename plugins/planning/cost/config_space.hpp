// Every valid layout of a model on a number of GPUs.
#pragma once

#include <functional>

#include "cost/estimator.hpp"

namespace shardwright::cost {

/// tp and cp go up to this, unless they are pinned.
inline constexpr std::int64_t max_searched_group = 64;

/// Whether a framework can run the layout. Empty for any layout.
using ConfigFilter = std::function<bool(const ParallelConfig&, const Training&, const Workload&)>;

struct ConfigSpace {
  const Training& training;
  Constraints constraints;
  ConfigFilter allows{};
  /// Leaves out each layout whose weights, gradients and optimizer would overflow even if spread evenly over the
  /// stages.
  bool prunes = true;

  /// Returns how many were pruned. `visit` returns false to stop.
  std::int64_t for_each(Estimator& estimator, std::int64_t gpus,
                        const std::function<bool(const ParallelConfig&)>& visit) const;
};

}  // namespace shardwright::cost
