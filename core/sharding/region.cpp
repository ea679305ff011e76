#include <algorithm>
#include <shardwright/checked.hpp>
#include <shardwright/region.hpp>

namespace shardwright {

void append(Ranges& ranges, Range range) {
  if (range.size() <= 0) return;
  if (!ranges.empty() && ranges.back().end >= range.begin) {
    ranges.back().end = std::max(ranges.back().end, range.end);
  } else {
    ranges.push_back(range);
  }
}

Range deal(Range range, std::int64_t ways, std::int64_t which) {
  const auto edge = [&](std::int64_t i) {
    return range.begin + range.size() / ways * i + std::min(i, range.size() % ways);
  };
  return {edge(which), edge(which + 1)};
}

Region whole(const Shape& shape) {
  Region region(shape.size());
  for (std::size_t d = 0; d < shape.size(); ++d) append(region[d], {0, shape[d]});
  return region;
}

Shape shape_of(const Region& region) {
  Shape shape;
  shape.reserve(region.size());
  for (const Ranges& ranges : region) shape.push_back(count(ranges));
  return shape;
}

std::int64_t count(const Ranges& ranges) {
  std::int64_t total = 0;
  for (const Range& range : ranges) total += range.size();
  return total;
}

std::int64_t count(const Region& region) {
  std::int64_t total = 1;
  for (const Ranges& ranges : region) total = checked_multiply(total, count(ranges));
  return total;
}

std::int64_t count(const Shape& shape) {
  std::int64_t total = 1;
  for (const std::int64_t size : shape) total = checked_multiply(total, size);
  return total;
}

Ranges intersect(const Ranges& a, const Ranges& b) {
  Ranges common;
  for (std::size_t i = 0, j = 0; i < a.size() && j < b.size();) {
    append(common, {std::max(a[i].begin, b[j].begin), std::min(a[i].end, b[j].end)});
    ++(a[i].end < b[j].end ? i : j);
  }
  return common;
}

Region intersect(const Region& a, const Region& b) {
  Region common(a.size());
  for (std::size_t d = 0; d < a.size(); ++d) common[d] = intersect(a[d], b[d]);
  return common;
}

std::int64_t local_index(const Ranges& ranges, std::int64_t index) {
  std::int64_t below = 0;
  for (const Range& range : ranges) {
    if (range.begin >= index) break;
    below += std::min(range.end, index) - range.begin;
  }
  return below;
}

Ranges select(const Ranges& ranges, const Ranges& local) {
  Ranges global;
  std::int64_t start = 0;  // the local position of ranges[i]
  for (std::size_t i = 0, j = 0; i < ranges.size() && j < local.size();) {
    const std::int64_t stop = start + ranges[i].size();
    const std::int64_t shift = ranges[i].begin - start;
    append(global, {std::max(start, local[j].begin) + shift, std::min(stop, local[j].end) + shift});
    if (stop < local[j].end) {
      start = stop;
      ++i;
    } else {
      ++j;
    }
  }
  return global;
}

}  // namespace shardwright
