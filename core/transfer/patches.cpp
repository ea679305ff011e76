#include "transfer/patches.hpp"

#include <algorithm>
#include <shardwright/checked.hpp>

namespace shardwright {
namespace {

using Stretches = std::vector<Patch::Stretch>;

/// The same logical indices in two shards.
struct StretchPair {
  Patch::Stretch from;
  Patch::Stretch to;
};

/// What is left, from a logical index on, of the stretch that has it.
Patch::Stretch rest_from(const Stretches& stretches, std::int64_t index) {
  Patch::Stretch rest = *std::prev(std::ranges::upper_bound(stretches, index, {}, &Patch::Stretch::logical_begin));
  const std::int64_t passed = index - rest.logical_begin;
  rest.begin += passed * rest.step;
  rest.size -= passed;
  return rest;
}

bool goes_on(const Patch::Stretch& last, const Patch::Stretch& next) {
  return last.step == next.step && last.begin + last.size * last.step == next.begin;
}

std::vector<StretchPair> stretch_pairs(const Ranges& what, const Stretches& held, const Stretches& wanted) {
  std::vector<StretchPair> pairs;
  for (const Range& range : what) {
    for (std::int64_t index = range.begin; index < range.end;) {
      StretchPair pair{rest_from(held, index), rest_from(wanted, index)};
      const std::int64_t size = std::min({range.end - index, pair.from.size, pair.to.size});
      pair.from.size = pair.to.size = size;
      if (size == 1) pair.from.step = pair.to.step = 1;
      if (!pairs.empty() && goes_on(pairs.back().from, pair.from) && goes_on(pairs.back().to, pair.to)) {
        pairs.back().to.size = pairs.back().from.size += size;
      } else {
        pairs.push_back(pair);
      }
      index += size;
    }
  }
  return pairs;
}

/// For each logical dim, the dim of the shard that it runs along.
Shape dims_by_logical(const Parcel& parcel) {
  Shape dims(std::ranges::count_if(parcel.dims, [](const Stretches& dim) { return dim.front().logical_dim >= 0; }));
  for (std::int64_t d = 0; d < std::ssize(parcel.dims); ++d) {
    if (const std::int64_t logical = parcel.dims[d].front().logical_dim; logical >= 0) dims[logical] = d;
  }
  return dims;
}

/// Empty if the elements are in the target's order already.
Shape order_between(const Parcel& from, const Parcel& to) {
  const Shape source_dims = dims_by_logical(from);
  Shape order;
  for (const Stretches& dim : to.dims) {
    if (dim.front().logical_dim >= 0) order.push_back(source_dims[dim.front().logical_dim]);
  }
  if (std::ranges::is_sorted(order)) return {};
  for (std::int64_t d = std::ssize(from.dims) - 1; d >= 0; --d) {
    if (from.dims[d].front().logical_dim < 0) order.insert(order.begin(), d);
  }
  return order;
}

void put_stretch(const Patch::Stretch& stretch, std::int64_t dim, Transfer::Box& box, Shape& steps) {
  box[dim] = {stretch.begin, stretch.begin + (stretch.size - 1) * stretch.step + 1};
  if (stretch.step == 1) return;
  steps.resize(box.size(), 1);
  steps[dim] = stretch.step;
}

Transfer::Box first_element(const Parcel& parcel) {
  Transfer::Box box;
  for (const Stretches& dim : parcel.dims) box.push_back({dim.front().begin, dim.front().begin + 1});
  return box;
}

}  // namespace

Patch whole_patch(std::string logical, const Shape& shape) {
  Patch patch{std::move(logical), shape, {}};
  for (const std::int64_t size : shape) patch.dims.push_back({0, size, 1, std::ssize(patch.dims), 0});
  return patch;
}

Patch::Stretch clipped(const Patch::Stretch& stretch, Range range) {
  const auto before = [&](std::int64_t index) {
    return std::min(ceil_divide(std::max<std::int64_t>(index - stretch.begin, 0), stretch.step), stretch.size);
  };
  const std::int64_t first = before(range.begin);
  return {stretch.begin + first * stretch.step, before(range.end) - first, stretch.step, stretch.logical_dim,
          stretch.logical_begin + first};
}

Region Parcel::region() const {
  Region logical;
  for (const std::int64_t d : dims_by_logical(*this)) {
    Ranges& ranges = logical.emplace_back();
    for (const Patch::Stretch& one : dims[d]) append(ranges, {one.logical_begin, one.logical_begin + one.size});
  }
  return logical;
}

void add_parcels(std::size_t number, const Patch& patch, const Holdings& regions, std::vector<Parcel>& parcels) {
  for (std::int64_t rank = 0; rank < std::ssize(regions); ++rank) {
    const std::optional<Region>& region = regions[rank];
    if (!region) continue;
    Parcel parcel{number, rank, std::vector<Stretches>(patch.dims.size())};
    for (std::size_t d = 0; d < patch.dims.size(); ++d) {
      std::int64_t local = 0;
      for (const Range& range : (*region)[d]) {
        Patch::Stretch part = clipped(patch.dims[d], range);
        part.begin += local - range.begin;
        if (part.size > 0) parcel.dims[d].push_back(part);
        local += range.size();
      }
    }
    if (std::ranges::none_of(parcel.dims, &Stretches::empty)) parcels.push_back(std::move(parcel));
  }
}

std::vector<Transfer::Copy> copies_between(const Region& what, const Parcel& from, const Parcel& to) {
  std::vector<Transfer::Copy> copies{{"", from.rank, first_element(from), to.rank, first_element(to)}};
  copies.front().order = order_between(from, to);
  const Shape source_dims = dims_by_logical(from);
  const Shape target_dims = dims_by_logical(to);
  // One copy for each choice of a stretch in each dim.
  for (std::size_t d = 0; d < what.size(); ++d) {
    const std::vector<StretchPair> pairs = stretch_pairs(what[d], from.dims[source_dims[d]], to.dims[target_dims[d]]);
    std::vector<Transfer::Copy> longer;
    for (const Transfer::Copy& start : copies) {
      for (const StretchPair& pair : pairs) {
        Transfer::Copy& copy = longer.emplace_back(start);
        put_stretch(pair.from, source_dims[d], copy.source_box, copy.source_steps);
        put_stretch(pair.to, target_dims[d], copy.target_box, copy.target_steps);
      }
    }
    copies = std::move(longer);
  }
  return copies;
}

}  // namespace shardwright
