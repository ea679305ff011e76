// How long collectives take among ranks that lie evenly spaced over the nodes.
#pragma once

#include <algorithm>
#include <cmath>

#include "cost/layout.hpp"

namespace shardwright::cost {

/// Each figure is for the whole buffer of one rank: what it has after a gather, or before a scatter.
class Group {
 public:
  Group(const Training& training, std::int64_t ranks, std::int64_t stride) {
    if (ranks <= 1) return;
    const Gpu& gpu = training.gpu;
    const Habits& habits = training.habits;
    const auto size = static_cast<double>(ranks);
    const auto on_node = static_cast<double>(std::clamp<std::int64_t>(gpu.per_node / stride, 1, ranks));
    const double nvlink = gpu.nvlink_bytes_per_s * habits.nvlink_efficiency;
    ring_s_per_byte_ = (size - 1) / size / nvlink;
    all_to_all_s_per_byte_ = (on_node - 1) / size / nvlink;
    // A ring has a hop for each rank, and the constant is for up to eight.
    latency_s_ = habits.latency_us * 1e-6 * std::max(1.0, size / 8);
    if (on_node < size) {
      const double network = gpu.network_bytes_per_s * habits.network_efficiency;
      // A ring leaves each node once, and its members there share out that hop among their network cards.
      const double cards = 1 + (on_node - 1) * habits.card_pooling;
      ring_s_per_byte_ = std::max(ring_s_per_byte_, (size - 1) / size / (cards * network));
      all_to_all_s_per_byte_ = std::max(all_to_all_s_per_byte_, (size - on_node) / size / network);
    }
    all_to_all_s_per_byte_ /= habits.all_to_all_efficiency;
  }

  /// All-gathers or reduce-scatters. An all-reduce is one of each.
  double ring_s(double calls, double bytes) const { return calls * latency_s_ + bytes * ring_s_per_byte_; }
  double all_to_all_s(double calls, double bytes) const { return calls * latency_s_ + bytes * all_to_all_s_per_byte_; }

 private:
  double latency_s_ = 0;
  double ring_s_per_byte_ = 0;
  double all_to_all_s_per_byte_ = 0;
};

/// What is left of a transfer when a share of it can run beside `work_s` of computing.
inline double exposed_s(double transfer_s, double hidden_share, double work_s) {
  return transfer_s - hidden_share * std::min(transfer_s, work_s);
}

}  // namespace shardwright::cost
