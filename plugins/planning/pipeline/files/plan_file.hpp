// A plan as JSON: {"<body>": {"<kind>": [[count for each stage] for each chunk]}}.
#pragma once

#include <shardwright/data.hpp>

#include "pipeline/problem.hpp"
#include "pipeline/task_graph.hpp"

namespace shardwright::pipeline {

/// Kinds that are used nowhere are left out.
Data layers_data(const Problem& problem, const TaskGraph& graph, const StagePlan& plan);
StagePlan plan_from_layers(const Data& layers, const Problem& problem, const TaskGraph& graph);

}  // namespace shardwright::pipeline
