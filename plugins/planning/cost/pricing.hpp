// Seconds and bytes for one segment of a workload, on one GPU and under one trainer.
#pragma once

#include "cost/network.hpp"
#include "cost/parallel_config.hpp"
#include "cost/workload.hpp"

namespace shardwright::cost {

/// Times are for one micro-batch unless they say otherwise.
struct Price {
  double forward_s = 0;
  double backward_s = 0;
  /// The parts of those two that are spent waiting for transfers.
  double tp_s = 0;
  double cp_s = 0;
  double ep_s = 0;
  double dp_s = 0;
  /// Once a step, before any of it is hidden: summing the gradients, the update, and handing round the new weights.
  double reduce_s = 0;
  double gather_s = 0;
  double optimizer_s = 0;
  /// Also once a step: summing the gradients of what several ranks of tp hold.
  double sum_s = 0;

  double weight_bytes = 0;
  double gradient_bytes = 0;
  double optimizer_bytes = 0;
  /// For each micro-batch in flight.
  double activation_bytes = 0;
  /// Only while its backward pass runs.
  double working_bytes = 0;
  double logit_bytes = 0;
  /// Gathered weights, and gradients on their way to where they are kept.
  double buffer_bytes = 0;

  double resident_bytes() const { return weight_bytes + gradient_bytes + optimizer_bytes; }
};

class Pricing {
 public:
  Pricing(const Training& training, const ParallelConfig& layout);

  /// The segments outside the blocks stay in 16 bits.
  Price price(const Segment& segment, Recompute recompute, bool is_block) const;
  /// Of parameters alone, with no work.
  Price price_of_state(double parameters) const;
  /// Handing a block's input to the next stage, or its gradient back.
  double send_s(const Segment& block) const;
  /// Summing a tied table's gradients between the first stage and the last.
  double tie_s(double parameters) const;

 private:
  void add_passes(Price& price, const Segment& segment, Recompute recompute, bool fp8) const;
  void add_activations(Price& price, const Segment& segment, Recompute recompute, bool fp8) const;
  void add_state(Price& price, const Segment& segment) const;
  double between_stages_s(double bytes) const;

  /// The ranks that hold copies of one weight, were it not for ZeRO.
  struct Holders {
    Holders(const Training& training, const ParallelConfig& layout, std::int64_t ep);

    double shards;
    Group sharing;
    Group replicas;
  };

  const Training& training_;
  const ParallelConfig& layout_;
  double batch_;
  /// What ZeRO cuts during a step.
  std::int64_t zero_;
  Holders dense_;
  Holders experts_;
};

}  // namespace shardwright::cost
