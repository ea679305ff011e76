// What each rank holds of a patch, and the boxes that take elements from one rank's part to another's.
#pragma once

#include <shardwright/transfer.hpp>

#include "transfer/tiles.hpp"

namespace shardwright {

/// All of a tensor is all of a logical one.
Patch whole_patch(std::string logical, const Shape& shape);

/// The part of a stretch that lies in a range. Its size is 0 or less if there is none.
Patch::Stretch clipped(const Patch::Stretch& stretch, Range range);

/// One rank's part of one patch.
struct Parcel {
  /// Which of a list of patches.
  std::size_t number = 0;
  std::int64_t rank = 0;
  /// For each dim, in the indices of the rank's shard, ascending.
  std::vector<std::vector<Patch::Stretch>> dims;

  /// Of the logical tensor.
  Region region() const;
};

/// Adds one for each rank that has some of the patch.
void add_parcels(std::size_t number, const Patch& patch, const Holdings& regions, std::vector<Parcel>& parcels);

/// The fewest copies of a logical region that both parcels contain. They have no names yet.
std::vector<Transfer::Copy> copies_between(const Region& what, const Parcel& from, const Parcel& to);

}  // namespace shardwright
