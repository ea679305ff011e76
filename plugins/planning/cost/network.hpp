// How long collectives take among ranks that lie evenly spaced over the nodes.
#pragma once

#include <algorithm>
#include <cmath>

#include "cost/parallel_config.hpp"

namespace shardwright::cost {

/// Bytes are those of one rank's whole buffer: what it has after a gather, or before a scatter.
class Group {
 public:
  Group(const Training& training, std::int64_t ranks, std::int64_t stride)
      : profile_(training.profile),
        size_(static_cast<double>(ranks)),
        on_node_(static_cast<double>(std::clamp<std::int64_t>(training.gpu.per_node / stride, 1, ranks))),
        nvlink_(training.gpu.nvlink_bytes_per_s * profile_.nvlink_efficiency),
        network_(training.gpu.network_bytes_per_s * profile_.network_efficiency) {}

  /// All-gathers or reduce-scatters. An all-reduce is one of each.
  double ring_s(double calls, double bytes) const {
    // A ring leaves each node once, and its members there share out that hop among their network cards.
    const double cards = 1 + (on_node_ - 1) * profile_.card_pooling;
    const double rate = on_node_ < size_ ? std::min(nvlink_, cards * network_) : nvlink_;
    return calls * latency_s() + bytes * (size_ - 1) / size_ / rate;
  }

  /// The buffer has `copies` of each row. Those that are bound for one node cross the network as one.
  double all_to_all_s(double calls, double bytes, double copies) const {
    const double within_s = bytes * (on_node_ - 1) / size_ / (nvlink_ * profile_.all_to_all_efficiency);
    if (on_node_ == size_) return calls * latency_s() + within_s;
    const double nodes = size_ / on_node_;
    const double others_reached = (nodes - 1) * (1 - std::pow(1 - 1 / nodes, copies));
    return calls * latency_s() + std::max(within_s, bytes / copies * others_reached / network_);
  }

 private:
  /// There is a hop for each rank, and the constant is for up to eight.
  double latency_s() const { return size_ > 1 ? profile_.latency_us * 1e-6 * std::max(1.0, size_ / 8) : 0; }

  const TrainerProfile& profile_;
  double size_;
  double on_node_;
  double nvlink_;
  double network_;
};

/// What is left of a transfer when a share of it can run beside `work_s` of computing.
inline double exposed_s(double transfer_s, double hidden_share, double work_s) {
  return transfer_s - hidden_share * std::min(transfer_s, work_s);
}

}  // namespace shardwright::cost
