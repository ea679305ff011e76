// Who holds, and who wants, each part of a tensor in two layouts. Transfer plans and collectives are both made of this.
#pragma once

#include <optional>
#include <shardwright/region.hpp>
#include <vector>

namespace shardwright {

/// Each rank's region of one tensor, if it has any.
using Holdings = std::vector<std::optional<Region>>;

/// A region that every rank holds, and wants, either wholly or not at all. The ranks ascend.
struct Tile {
  Region region;
  std::vector<std::int64_t> holders;
  std::vector<std::int64_t> wanters;
};

/// The tiles that some rank wants. None is empty, and no two overlap.
std::vector<Tile> tiles_between(std::size_t dims, const Holdings& held, const Holdings& wanted);

/// Spreads sending over the ranks that hold the same.
class Senders {
 public:
  explicit Senders(std::int64_t ranks) : sent_(static_cast<std::size_t>(ranks)) {}

  /// `local` if it is among the holders, since that costs nothing. Else the one that has sent the least.
  std::int64_t choose(const std::vector<std::int64_t>& holders, std::int64_t local, std::int64_t size);

 private:
  std::vector<std::int64_t> sent_;
};

}  // namespace shardwright
