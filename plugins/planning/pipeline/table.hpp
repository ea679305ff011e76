// A scored plan as text for the terminal.
#pragma once

#include <string>

#include "pipeline/solver.hpp"

namespace shardwright::pipeline {

/// Rounded up, so that a limit of this much is enough.
std::string megabytes(double mb);
/// With about six digits.
std::string duration(double time);

/// A row for each stage: its layers, its recomputation, its bubble, and its peak memory as a bar.
std::string stage_table(const TaskGraph& graph, const ScoredPlan& scored, double limit_mb);

}  // namespace shardwright::pipeline
