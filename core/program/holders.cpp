#include "program/holders.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <shardwright/text.hpp>

namespace shardwright {

Holders holders_of(const std::vector<Cut>& cuts, std::int64_t size, const Mesh& mesh) {
  if (std::ranges::none_of(cuts, [](const Cut& cut) { return std::ranges::any_of(cut.grain.parts, &Part::leaders); }))
    return {};
  const std::vector<std::string> used = cut_axes({{cuts}});
  std::vector<Axis> axes = mesh.axes();
  std::erase_if(axes, [&](const Axis& axis) { return !contains(used, axis.name); });
  const Mesh small(std::move(axes));
  // At each index, the ranks whose ranges begin or end there.
  std::map<std::int64_t, std::vector<std::int64_t>> edges;
  for (std::int64_t rank = 0; rank < small.ranks(); ++rank) {
    for (const auto& [begin, end] : ranges_of(cuts, size, small, rank)) {
      edges[begin].push_back(rank);
      edges[end].push_back(rank);
    }
  }
  std::set<std::vector<std::int64_t>> groups;
  std::set<std::int64_t> holding;
  std::vector<std::int64_t> shared(static_cast<std::size_t>(small.ranks()));
  std::int64_t last = 0;
  for (const auto& [index, ranks] : edges) {
    if (holding.size() > 1) {
      groups.emplace(holding.begin(), holding.end());
      for (const std::int64_t rank : holding) shared[static_cast<std::size_t>(rank)] += index - last;
    }
    for (const std::int64_t rank : ranks) {
      if (holding.erase(rank) == 0) holding.insert(rank);
    }
    last = index;
  }
  Holders holders{.groups = {groups.begin(), groups.end()}, .shared = std::ranges::max(shared)};
  for (const Axis& axis : small.axes()) holders.axes.push_back(axis.name);
  return holders;
}

}  // namespace shardwright
