#include "transfer/coverage.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <shardwright/error.hpp>

#include "transfer/runs.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t max_cells = std::int64_t{1} << 26;

/// For each dim, every index at which some piece begins or ends. They divide the tensor into cells, each of
/// which a piece holds wholly or not at all.
std::vector<Shape> edges_of(const StoredTensor& tensor) {
  std::vector<Shape> edges;
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    Shape here{0, tensor.shape[d]};
    for (const Piece& piece : tensor.pieces) {
      for (const Range& range : piece.region[d]) here.insert(here.end(), {range.begin, range.end});
    }
    std::ranges::sort(here);
    here.erase(std::unique(here.begin(), here.end()), here.end());
    edges.push_back(std::move(here));
  }
  return edges;
}

Region in_cells(Region region, const std::vector<Shape>& edges) {
  for (std::size_t d = 0; d < region.size(); ++d) {
    const auto cell = [&](std::int64_t index) { return std::ranges::lower_bound(edges[d], index) - edges[d].begin(); };
    for (Range& range : region[d]) range = {cell(range.begin), cell(range.end)};
  }
  return region;
}

}  // namespace

Coverage coverage_of(const StoredTensor& tensor) {
  const std::vector<Shape> edges = edges_of(tensor);
  const Region grid = in_cells(whole(tensor.shape), edges);
  if (count(grid) > max_cells) throw Error(fmt::format("{} is stored in too many irregular pieces", tensor.name));
  std::vector<bool> held(static_cast<std::size_t>(count(grid)));

  Coverage coverage;
  for (const Piece& piece : tensor.pieces) {
    Coverage::Role& role = coverage.roles.emplace_back();
    if (count(piece.region) == 0) continue;
    const Region cells = in_cells(piece.region, edges);
    Runs(cells, cells, grid).for_each([&](Runs::Run run) {
      for (auto cell = held.begin() + run.to, end = cell + run.size; cell != end; ++cell) {
        (*cell ? role.repeats : role.adds) = true;
        *cell = true;
      }
    });
  }
  if (auto cell = std::find(held.begin(), held.end(), false) - held.begin(); cell < std::ssize(held)) {
    Shape index(grid.size());
    for (std::size_t d = grid.size(); d-- > 0; cell /= count(grid[d]))
      index[d] = edges[d][static_cast<std::size_t>(cell % count(grid[d]))];
    coverage.gap = std::move(index);
  }
  return coverage;
}

}  // namespace shardwright
