// How much a plan puts on each rank.
#pragma once

#include <shardwright/plan.hpp>
#include <vector>

namespace shardwright {

/// The plan's tensors, by number, in groups of one dtype, shape, spec and kind of stack. A large model has only a few,
/// so working by group keeps planning quick.
using Alike = std::vector<std::vector<std::size_t>>;
Alike alike_tensors(const Plan& plan);

/// The smallest and the largest size of each dim of a tensor's shards.
std::pair<Shape, Shape> shard_sizes(const PlannedTensor& tensor, const Mesh& mesh);

/// The public one, for a caller that has grouped the tensors already.
std::vector<std::int64_t> bytes_per_rank(const Plan& plan, const Alike& alike);

/// How far the largest load is above the mean: 0.25 for a quarter.
double imbalance(const std::vector<std::int64_t>& loads);

}  // namespace shardwright
