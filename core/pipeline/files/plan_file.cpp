#include "pipeline/files/plan_file.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>

#include "base/text.hpp"
#include "pipeline/files/figures.hpp"

namespace shardwright::pipeline {
namespace {

const Data::Table& grids_of(const Data& body) {
  std::vector<std::string> names;
  for (const Recompute kind : recompute_kinds) names.emplace_back(name_of(kind));
  body.allow_only(names);
  return body.as_table();
}

}  // namespace

Grid grid_from(const Data& rows, std::int64_t chunks, std::int64_t stages, std::int64_t least) {
  const auto is_row = [&](const Data& row) { return row.is_list() && std::ssize(row.as_list()) == stages; };
  if (!rows.is_list() || std::ssize(rows.as_list()) != chunks || !std::ranges::all_of(rows.as_list(), is_row)) {
    throw Error(fmt::format("expected {} of {}", plural(chunks, "list"), plural(stages, "number")),
                {.where = rows.origin(),
                 .cause = fmt::format("vpp is {} and pp is {}", chunks, stages),
                 .works = "a list for each chunk, with a number for each stage"});
  }
  Grid grid;
  for (const Data& row : rows.as_list()) {
    grid.emplace_back();
    for (const Data& count : row.as_list()) grid.back().push_back(count_from(count, least));
  }
  return grid;
}

Data layers_data(const Problem& problem, const TaskGraph& graph, const StagePlan& plan) {
  Data layers;
  const Grid zeros(graph.shape().chunks, std::vector<std::int64_t>(graph.shape().stages));
  for (std::size_t b = 0; b < problem.bodies.size(); ++b) {
    Data& kinds = layers.set(problem.bodies[b].name, Data::Table{});
    for (const Recompute kind : recompute_kinds) {
      Grid grid = zeros;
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
      const Recompute kind = *std::ranges::find(recompute_kinds, name, name_of);
      const Grid grid = grid_from(rows, graph.shape().chunks, graph.shape().stages, 0);
      for (std::size_t k = 0; k < graph.cells(); ++k)
        plan.cells[k][b][kind] = grid[graph.chunk_of(k)][graph.stage_of(k)];
    }
  }
  return plan;
}

Grid cell_sizes_from_layers(const Data& layers) {
  Grid sizes;
  for (const auto& body : layers.as_table()) {
    for (const auto& [kind, rows] : grids_of(body.second)) {
      if (sizes.empty()) {
        const std::size_t stages = rows.as_list().empty() ? 1 : rows.as_list().front().as_list().size();
        sizes.assign(std::clamp<std::size_t>(rows.as_list().size(), 1, max_chunks),
                     std::vector<std::int64_t>(std::clamp<std::size_t>(stages, 1, max_stages)));
      }
      const Grid grid = grid_from(rows, std::ssize(sizes), std::ssize(sizes.front()), 0);
      for (std::size_t c = 0; c < grid.size(); ++c)
        std::ranges::transform(sizes[c], grid[c], sizes[c].begin(), std::plus<>());
    }
  }
  if (sizes.empty()) throw Error("the plan places no layers", {.where = layers.origin()});
  return sizes;
}

}  // namespace shardwright::pipeline
