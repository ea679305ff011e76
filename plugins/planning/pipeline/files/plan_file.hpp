// A plan as JSON: {"<body>": {"<kind>": [[count for each stage] for each chunk]}}.
#pragma once

#include <shardwright/registry.hpp>

#include "pipeline/problem.hpp"
#include "pipeline/task_graph.hpp"

namespace shardwright::pipeline {

/// [chunk][stage]
using CellGrid = std::vector<std::vector<std::int64_t>>;
/// Throws unless `rows` has that shape, and no number below `least`.
CellGrid grid_from(const Data& rows, std::int64_t chunks, std::int64_t stages, std::int64_t least);

/// Kinds that are used nowhere are left out.
Data layers_data(const Problem& problem, const TaskGraph& graph, const StagePlan& plan);
StagePlan plan_from_layers(const Data& layers, const Problem& problem, const TaskGraph& graph);

/// A job's settings with its `pipeline.plan`, if it has one, turned into `mesh` and `pipeline` keys.
Data with_stage_plan(const Data& settings, const Registry& registry);

}  // namespace shardwright::pipeline
