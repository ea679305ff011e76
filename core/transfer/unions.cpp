#include "transfer/unions.hpp"

#include <algorithm>
#include <map>
#include <utility>

namespace shardwright {
namespace {

Ranges without_overlaps(Ranges ranges) {
  std::ranges::sort(ranges);
  Ranges all;
  for (const Range& range : ranges) {
    const Range fresh{all.empty() ? range.begin : std::max(range.begin, all.back().end), range.end};
    if (fresh.size() > 0) append(all, fresh);
  }
  return all;
}

}  // namespace

std::vector<Region> united(std::vector<Region> regions) {
  std::erase_if(regions, [](const Region& region) { return count(region) == 0; });
  if (regions.size() < 2) return regions;
  if (regions.front().empty()) return {Region()};
  // Regions that differ in one dim only are one region together.
  for (std::size_t d = regions.front().size(); d-- > 0;) {
    std::map<Region, Ranges> by_other_dims;
    for (Region& region : regions) {
      const Ranges own = std::exchange(region[d], {});
      Ranges& all = by_other_dims[std::move(region)];
      all.insert(all.end(), own.begin(), own.end());
    }
    regions.clear();
    for (auto& [others, ranges] : by_other_dims) regions.emplace_back(others)[d] = without_overlaps(std::move(ranges));
  }
  return regions;
}

Region select(const Region& region, const Region& local) {
  Region part;
  for (std::size_t d = 0; d < region.size(); ++d) part.push_back(select(region[d], local[d]));
  return part;
}

}  // namespace shardwright
