// MindFormers' `offset`, `recompute`, `select_recompute` and `select_comm_recompute`.
// Each count applies to the first layers of a cell, and cell k is chunk k / pp of stage k % pp.
#pragma once

#include <algorithm>
#include <shardwright/data.hpp>
#include <shardwright/recompute.hpp>
#include <shardwright/text.hpp>
#include <vector>

namespace shardwright::exporters {

/// A cell of both `select` and `comm` layers does not read back the same.
inline Data mindformers_keys(const std::vector<std::vector<Recompute>>& cells, std::int64_t stages) {
  std::int64_t layers = 0;
  for (const auto& cell : cells) layers += std::ssize(cell);
  const auto grid_of = [&](const std::vector<Recompute>& kinds, std::int64_t baseline = 0) {
    std::vector<std::vector<std::int64_t>> grid(cells.size() / stages);
    for (std::size_t k = 0; k < cells.size(); ++k) {
      grid[k / stages].push_back(
          std::ranges::count_if(cells[k], [&](Recompute kind) { return contains(kinds, kind); }) - baseline);
    }
    return Data(grid);
  };
  using enum Recompute;
  return {{"offset", grid_of({recompute_kinds.begin(), recompute_kinds.end()}, layers / std::ssize(cells))},
          {"recompute", grid_of({full})},
          {"select_recompute", grid_of({Recompute::select, both, full})},
          {"select_comm_recompute", grid_of({comm, both, full})}};
}

}  // namespace shardwright::exporters
