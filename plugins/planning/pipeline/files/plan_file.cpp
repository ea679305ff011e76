#include "pipeline/files/plan_file.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "pipeline/files/figures.hpp"

namespace shardwright::pipeline {

Data layers_data(const Problem& problem, const TaskGraph& graph, const StagePlan& plan) {
  Data layers;
  const CellGrid zeros(graph.shape().chunks, std::vector<std::int64_t>(graph.shape().stages));
  for (std::size_t b = 0; b < problem.bodies.size(); ++b) {
    Data& kinds = layers.set(problem.bodies[b].name, Data::Table{});
    for (const Recompute kind : recompute_kinds) {
      CellGrid grid = zeros;
      for (std::size_t k = 0; k < graph.cells(); ++k)
        grid[graph.chunk_of(k)][graph.stage_of(k)] = plan.cells[k][b][kind];
      if (grid != zeros) kinds.set(name_of(kind), grid);
    }
  }
  return layers;
}

StagePlan plan_from_layers(const Data& layers, const Problem& problem, const TaskGraph& graph) {
  std::vector<std::string> names;
  for (const Body& body : problem.bodies) names.push_back(body.name);
  layers.allow_only(names);
  StagePlan plan{{graph.cells(), std::vector<KindCounts>(names.size())}};
  for (std::size_t b = 0; b < names.size(); ++b) {
    for (const auto& [name, rows] : grids_of(layers.at(names[b]))) {
      const Recompute kind = *std::ranges::find(recompute_kinds, name, [](Recompute one) { return name_of(one); });
      const CellGrid grid = grid_from(rows, graph.shape().chunks, graph.shape().stages, 0);
      for (std::size_t k = 0; k < graph.cells(); ++k)
        plan.cells[k][b][kind] = grid[graph.chunk_of(k)][graph.stage_of(k)];
    }
  }
  return plan;
}

}  // namespace shardwright::pipeline
