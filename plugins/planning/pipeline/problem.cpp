#include "pipeline/problem.hpp"

#include <fmt/format.h>

#include <numeric>
#include <ranges>
#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>
#include <shardwright/region.hpp>
#include <shardwright/text.hpp>

namespace shardwright::pipeline {

std::int64_t Problem::layers() const {
  std::int64_t count = 0;
  for (const Body& body : bodies) count = checked_add(count, body.layers);
  return count;
}

std::vector<std::size_t> Problem::body_of_each_layer() const {
  std::vector<std::size_t> owners;
  for (std::size_t b = 0; b < bodies.size(); ++b) owners.insert(owners.end(), bodies[b].layers, b);
  return owners;
}

std::int64_t total(const KindCounts& counts) {
  return std::accumulate(counts.values.begin(), counts.values.end(), std::int64_t{0});
}

KindCounts StagePlan::kinds_in(std::size_t cell) const {
  KindCounts sum;
  for (const KindCounts& counts : cells[cell]) {
    for (const Recompute kind : recompute_kinds) sum[kind] += counts[kind];
  }
  return sum;
}

StagePlan plan_from(const Problem& problem, const std::vector<CellKinds>& cells) {
  const std::vector<std::size_t> owners = problem.body_of_each_layer();
  StagePlan plan;
  std::size_t layer = 0;
  for (const CellKinds& kinds : cells) {
    auto& counts = plan.cells.emplace_back(problem.bodies.size());
    for (const Recompute kind : kinds) ++counts[owners.at(layer++)][kind];
  }
  return plan;
}

std::vector<CellKinds> cells_of(const StagePlan& plan) {
  std::vector<CellKinds> cells;
  for (const std::vector<KindCounts>& bodies : plan.cells) {
    CellKinds& kinds = cells.emplace_back();
    for (const KindCounts& counts : bodies) {
      for (const Recompute kind : std::views::reverse(recompute_kinds)) kinds.insert(kinds.end(), counts[kind], kind);
    }
  }
  return cells;
}

void require_fillable(const Problem& problem, std::size_t cells) {
  const std::int64_t layers = problem.layers();
  if (layers < 1 || layers > max_layers) {
    throw Error(fmt::format("cannot balance {}", plural(layers, "body layer")),
                {.works = fmt::format("`nb_layer` adding up to between 1 and {}", max_layers)});
  }
  if (layers + end_cells >= static_cast<std::int64_t>(cells)) return;
  throw Error(fmt::format("there are fewer layers than cells: {} for pp × vpp = {}", plural(layers, "layer"), cells),
              {.cause = "each cell but the first and the last must hold a body layer",
               .works = fmt::format("pp × vpp up to {}", layers + end_cells)});
}

std::vector<int> even_sizes(const Problem& problem, std::size_t cells) {
  const std::int64_t layers = problem.layers();
  const auto ways = static_cast<std::int64_t>(cells);
  std::vector<int> sizes;
  for (std::int64_t k = 0; k < ways; ++k) sizes.push_back(static_cast<int>(deal({0, layers}, ways, k).size()));
  if (layers + end_cells == ways) std::swap(sizes.front(), sizes[cells - 2]);
  return sizes;
}

}  // namespace shardwright::pipeline
