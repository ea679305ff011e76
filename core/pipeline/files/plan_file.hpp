// A plan as JSON: {"<body>": {"<kind>": [[count for each stage] for each chunk]}}.
#pragma once

#include <shardwright/data.hpp>

#include "pipeline/problem.hpp"
#include "pipeline/task_graph.hpp"

namespace shardwright::pipeline {

/// [chunk][stage]
using Grid = std::vector<std::vector<std::int64_t>>;

/// Rows of whole numbers of at least `least`. Throws unless there are `chunks` rows of `stages`.
Grid grid_from(const Data& rows, std::int64_t chunks, std::int64_t stages, std::int64_t least);

/// Kinds that are used nowhere are left out.
Data layers_data(const Problem& problem, const TaskGraph& graph, const StagePlan& plan);
StagePlan plan_from_layers(const Data& layers, const Problem& problem, const TaskGraph& graph);

/// The layers in each cell, of whatever body and kind. The grids give the shape.
Grid cell_sizes_from_layers(const Data& layers);

}  // namespace shardwright::pipeline
