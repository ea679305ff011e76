// A step time that no plan within the memory limit can beat.
#pragma once

#include "pipeline/problem.hpp"
#include "pipeline/task_graph.hpp"

namespace shardwright::pipeline {

/// A cell or a stage must wait for the first micro-batch to reach it, do all its work, and (unless weight gradients
/// can be put off) wait for the last to go back. This is the least that the slowest can then take, over all ways to
/// share out whole layers. Other waiting is left out, so the best plan usually lies some way above.
/// `reached` is the step time of some plan that fits; it only saves time.
double lower_bound(const Problem& problem, const TaskGraph& graph, double reached);

}  // namespace shardwright::pipeline
