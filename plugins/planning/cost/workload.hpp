// What a program asks of its first rank, summed into a few figures that hold for any GPU and any trainer.
#pragma once

#include <shardwright/gradients.hpp>
#include <shardwright/program.hpp>
#include <string>
#include <vector>

namespace shardwright::cost {

/// An all-reduce goes round twice, and counts twice in both.
struct Traffic {
  double calls = 0;
  double elements = 0;

  bool operator==(const Traffic&) const = default;
};

/// All collectives of one pattern among one group of ranks.
struct Exchange {
  enum class Over : std::uint8_t { tp, cp, ep };

  Over over = Over::tp;
  bool is_all_to_all = false;
  std::int64_t ranks = 1;
  /// The distance between two ranks of the group.
  std::int64_t stride = 1;
  Traffic forward{};
  Traffic backward{};
  /// Those that the backward pass gathers again, since only their shards are kept.
  double regathered = 0;
  /// To how many places each row is routed.
  double copies = 1;
};

/// The weights' gradients that one group of ranks sums once a step, though its ranks have the same batch.
struct Summed {
  std::int64_t ranks = 1;
  std::int64_t stride = 1;
  double elements = 0;
};

/// One block, or all that runs before the blocks or after them. Figures are for the forward pass of one sequence, in
/// elements, and grow with the micro-batch unless they count weights or launches.
struct Segment {
  double parameters = 0;
  /// Those that are dealt over ep, and so have fewer replicas. They are not among `parameters`.
  double expert_parameters = 0;

  /// Of the products with a weight.
  double matmul_flops = 0;
  /// The part of those that is on routed rows, in many small products.
  double expert_flops = 0;
  double matmul_elements = 0;
  double matmul_weights = 0;
  /// Of the products between activations.
  double attention_flops = 0;
  double scores = 0;
  double pointwise_elements = 0;
  /// Handed from one pointwise op to the next and to nothing else, so that a fused kernel never writes them.
  double chained_elements = 0;
  double launches = 0;
  /// Ops that pick rows by their data. The host waits for each.
  double routings = 0;
  std::vector<Exchange> exchanges;
  std::vector<Summed> sums;

  /// Kept for the backward pass. Parts of that are chained, or needed only by products with a weight, or are routed
  /// rows that are needed only where they come together again.
  double kept = 0;
  double kept_chained = 0;
  double kept_for_matmuls = 0;
  double kept_for_combining = 0;
  double input = 0;
  double largest_value = 0;
  /// The model's outputs, which the loss works on.
  double logits = 0;
};

struct Workload {
  /// What comes before the blocks, one for each of the traced blocks, and what comes after them.
  std::vector<Segment> segments;
  /// Counted in both the first and the last segment.
  double tied_parameters = 0;
  /// Whether all ranks get as many heads and experts, and whether any KV head is on several.
  bool is_even = true;
  bool repeats_units = false;
};

/// `blocks` are the paths of the program's blocks.
Workload workload_of(const Registry& registry, const Program& program, const Gradients& gradients,
                     const std::vector<std::string>& blocks);

}  // namespace shardwright::cost
