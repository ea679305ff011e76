// Sets of global indices. Strided, uneven and repeated cuts are all just ranges.
#pragma once

#include <compare>
#include <cstdint>
#include <shardwright/export.hpp>
#include <vector>

namespace shardwright {

using Shape = std::vector<std::int64_t>;

/// The indices begin, begin + 1, ..., end - 1.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
  auto operator<=>(const Range&) const = default;
};

/// Indices along one dim: ascending ranges, none empty and no two touching.
using Ranges = std::vector<Range>;

/// A part of a tensor: the product of one Ranges for each dim. Its elements lie in row-major order.
using Region = std::vector<Ranges>;

/// Adds a range at the end, keeping the form that Ranges promises.
SHARDWRIGHT_API void append(Ranges& ranges, Range range);

/// Share number `which` of `ways`, in order. Their sizes differ by at most one, and the earliest get the extra.
SHARDWRIGHT_API Range deal(Range range, std::int64_t ways, std::int64_t which);

SHARDWRIGHT_API Region whole(const Shape& shape);
SHARDWRIGHT_API Shape shape_of(const Region& region);

SHARDWRIGHT_API std::int64_t count(const Ranges& ranges);
SHARDWRIGHT_API std::int64_t count(const Region& region);
/// The product of the sizes. Throws if it overflows.
SHARDWRIGHT_API std::int64_t count(const Shape& shape);

SHARDWRIGHT_API Ranges intersect(const Ranges& a, const Ranges& b);
SHARDWRIGHT_API Region intersect(const Region& a, const Region& b);

/// How many of `ranges`' indices lie below `index`: the local position of a global index.
SHARDWRIGHT_API std::int64_t local_index(const Ranges& ranges, std::int64_t index);

/// The global indices at the local positions `local`.
SHARDWRIGHT_API Ranges select(const Ranges& ranges, const Ranges& local);

}  // namespace shardwright
