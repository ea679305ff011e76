// Holding what an earlier run left in a draft to the checksums in its journal.
#pragma once

#include <shardwright/format.hpp>
#include <shardwright/work.hpp>
#include <vector>

namespace shardwright {

struct DraftedPiece {
  std::size_t tensor;
  std::size_t file;
  Extent extent;
};

/// The tensors of the pieces whose bytes in `output`'s files differ. It reads in the files' order, and as it would a
/// source for this output, so a large draft does not fill the page cache. `is_gathered` is BandWork::is_in_order.
std::vector<std::size_t> read_back(const Checkpoint& output, std::vector<DraftedPiece> pieces, bool is_gathered,
                                   Work& work);

}  // namespace shardwright
