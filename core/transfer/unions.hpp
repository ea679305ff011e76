// What some ranks hold of a tensor together, so that it can be read in one pass and nothing else with it.
#pragma once

#include <shardwright/region.hpp>
#include <vector>

namespace shardwright {

/// Few regions that hold just what the given ones do. Each of those that is not empty lies wholly in one of them.
std::vector<Region> united(std::vector<Region> regions);

/// The global indices of a part of `region` that is given by local ones.
Region select(const Region& region, const Region& local);

}  // namespace shardwright
