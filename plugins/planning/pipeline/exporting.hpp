// Handing a stage plan to an exporter.
#pragma once

#include <shardwright/exporter.hpp>
#include <shardwright/registry.hpp>

#include "pipeline/problem.hpp"
#include "pipeline/task_graph.hpp"

namespace shardwright::pipeline {

/// The registered name that is `name` in any letter case. Throws for an unknown one, suggesting the nearest.
std::string exporter_name(const Registry& registry, const Data& name);

Pipeline pipeline_of(const TaskGraph& graph, std::int64_t layers);

/// The exporter's, for SolverOptions.
std::vector<RecomputeRule> rules_of(const Exporter& exporter, const Problem& problem, const TaskGraph& graph);

}  // namespace shardwright::pipeline
