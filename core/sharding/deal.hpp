// Sharing out a plain dim, and counting what a part deals out.
#pragma once

#include <algorithm>
#include <shardwright/checked.hpp>
#include <shardwright/spec.hpp>

namespace shardwright {

/// As torch.chunk: pieces of ceil(size / ways), so the last may be short or empty.
inline Range chunk(Range range, std::int64_t ways, std::int64_t which) {
  const std::int64_t piece = ceil_divide(range.size(), ways);
  return {std::min(range.end, range.begin + piece * which), std::min(range.end, range.begin + piece * (which + 1))};
}

/// How many things a part deals out: its leaders if it has any, else its units.
inline std::int64_t dealt_of(const Part& part) { return part.leaders > 0 ? part.leaders : part.units; }
inline std::int64_t bundles_of(const Part& part) { return ceil_divide(dealt_of(part), part.bundle); }

}  // namespace shardwright
