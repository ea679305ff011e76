// What each rank holds to serve a model: its weights, its caches, and the state of its recurrent layers.
#pragma once

#include <shardwright/planner.hpp>

#include "cost/gpu.hpp"

namespace shardwright::cost {

/// The share of a GPU's memory that is left for activations, the driver and the communication library.
inline constexpr double serving_reserve = 0.1;

struct ServingRank {
  std::int64_t stage = 0;
  double weight_bytes = 0;
  /// For one sequence of the asked length.
  double cache_bytes = 0;
  /// For one sequence of any length.
  double state_bytes = 0;

  double sequence_bytes() const { return cache_bytes + state_bytes; }
  bool operator==(const ServingRank&) const = default;
};

struct Serving {
  /// Of one replica, in the order of a checkpoint's files.
  std::vector<ServingRank> ranks;
  /// The rank that has room for the fewest sequences, and that number. It is negative if the weights overflow, and
  /// infinite if nothing is cached.
  std::size_t fullest = 0;
  double sequences = 0;
};

/// `element_bytes` is the size of a cached element.
Serving estimate_serving(const Registry& registry, const Model& model, const Plan& plan, const Gpu& gpu,
                         std::int64_t seq, double element_bytes);

}  // namespace shardwright::cost
