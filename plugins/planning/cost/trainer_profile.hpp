// How a trainer uses a GPU. docs/estimate.md explains each constant.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace shardwright::cost {

/// The defaults are also where every fit starts, and what it keeps to where the runs say nothing.
/// A count of `passes` multiplies the least memory traffic that the work could have.
struct TrainerProfile {
  // For each parameter.
  double weight_bytes = 2;
  double gradient_bytes = 4;
  double optimizer_bytes = 12;
  double reduced_bytes = 4;
  /// Kept for each score of plain attention.
  double score_bytes = 4;
  /// The share of a block, besides attention's scores, that selective recomputation drops and repeats.
  double selective_share = 0;
  /// For a row of a table that does not say: micro-batches and interleaved chunks for each stage. 0 for the fastest.
  double usual_rounds = 0;
  double usual_chunks = 0;
  /// Switches, 0 or 1.
  double fuses_pointwise = 1;
  double deals_by_work = 0;
  double stays_gathered = 0;
  double weighs_inside_experts = 0;
  double sends_once_to_a_node = 0;

  double activation_scale = 1;
  double logit_bytes = 6;
  double scratch_bytes = 2;
  double fragmentation = 0.15;
  double context_gib = 3;

  double matmul_efficiency = 0.9;
  double attention_efficiency = 0.55;
  double fp8_efficiency = 0.85;
  double expert_efficiency = 0.7;
  double matmul_passes = 0.6;
  double cast_passes = 1;
  double pointwise_passes = 1.5;
  double score_passes = 7;
  double loss_passes = 4;
  double optimizer_passes = 3;
  double launch_us = 40;
  double routing_us = 3000;
  double nvlink_efficiency = 0.7;
  double network_efficiency = 0.7;
  double card_pooling = 0.7;
  double all_to_all_efficiency = 0.6;
  double latency_us = 30;
  double gather_calls = 1;
  double send_us = 300;
  double tp_hidden = 0.3;
  double cp_hidden = 0.5;
  double ep_hidden = 0.3;
  double dp_hidden = 0.7;
  double gather_hidden = 0.5;
  double jitter = 0.01;
};

struct Constant {
  /// What a calibration fits it to.
  enum class Evidence : std::uint8_t { none, memory, time };
  enum class Domain : std::uint8_t { positive, share, toggle };

  std::string_view name;
  double TrainerProfile::*value;
  Evidence evidence = Evidence::none;
  Domain domain = Domain::positive;
  /// How far it may be expected to lie from its default: a standard deviation of its logarithm, or of a share's odds.
  double spread = 0;
};

std::span<const Constant> constants();

}  // namespace shardwright::cost
