#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>
#include <shardwright/dim.hpp>
#include <shardwright/spec.hpp>
#include <shardwright/text.hpp>

#include "sharding/deal.hpp"

namespace shardwright {
namespace {

// Work and memory grow with these, and a config of a few bytes can claim any number.
constexpr std::int64_t max_units = 1 << 16;
constexpr std::int64_t max_rounds = 1 << 18;

/// The positions within a part of `size` that a rank holds.
Range share_of(const Part& part, std::int64_t size, const Cut& cut, const Mesh& mesh, std::int64_t rank) {
  if (part.units == 0) {
    Range held{0, size};
    for (const std::string& axis : cut.axes) held = chunk(held, mesh.size(axis), mesh.coordinate(rank, axis));
    return held;
  }
  if (size % part.units != 0) throw Error(fmt::format("{} elements do not form {} equal units", size, part.units));
  const std::int64_t dealt = dealt_of(part);
  Range held{0, bundles_of(part)};
  for (const std::string& axis : cut.axes) held = deal(held, mesh.size(axis), mesh.coordinate(rank, axis));
  if (held.size() == 0) return {};
  held = {held.begin * part.bundle, std::min(dealt, checked_multiply(held.end, part.bundle))};
  const std::int64_t width = size / part.units;
  return {checked_multiply(held.begin, part.units) / dealt * width,
          ceil_divide(checked_multiply(held.end, part.units), dealt) * width};
}

Ranges apply(const Cut& cut, std::int64_t size, const Mesh& mesh, std::int64_t rank) {
  Ranges pieces;
  for (std::size_t p = 0; p < cut.grain.parts.size(); ++p) {
    const Ranges part = part_ranges(cut.grain, size, p);
    for (const Range& range : select(part, {share_of(cut.grain.parts[p], count(part), cut, mesh, rank)}))
      pieces.push_back(range);
  }
  std::ranges::sort(pieces);
  Ranges held;
  for (const Range& range : pieces) append(held, range);
  return held;
}

std::string to_string(const Cut& cut) {
  std::vector<std::int64_t> shares;
  std::vector<std::int64_t> units;
  for (const Part& part : cut.grain.parts) {
    shares.push_back(part.share);
    units.push_back(part.leaders > 0 ? part.units : bundles_of(part));
  }
  std::string text = join(cut.axes, "×");
  if (units.front() > 0) return fmt::format("{} by {} units", text, fmt::join(units, "+"));
  return shares.size() > 1 ? fmt::format("{} in parts {}", text, fmt::join(shares, ":")) : text;
}

}  // namespace

Ranges part_ranges(const Grain& grain, std::int64_t size, std::size_t part) {
  std::int64_t before = 0;
  std::int64_t total = 0;
  for (std::size_t p = 0; p < grain.parts.size(); ++p) {
    if (p == part) before = total;
    total = checked_add(total, grain.parts[p].share);
  }
  if (grain.rounds > max_rounds)
    throw Error(fmt::format("the parts of a dim take turns more than {} times", with_commas(max_rounds)));
  if (size % grain.rounds != 0) throw Error(fmt::format("{} elements do not form {} equal rounds", size, grain.rounds));
  const std::int64_t round = size / grain.rounds;
  // Rounding up makes equal parts that do not divide come out as DTensor's strided shards do.
  const std::int64_t scale = ceil_divide(round, total);
  const Range within{std::min(round, checked_multiply(before, scale)),
                     std::min(round, checked_multiply(before + grain.parts[part].share, scale))};
  Ranges ranges;
  for (std::int64_t start = 0; start < size; start += round) append(ranges, {start + within.begin, start + within.end});
  return ranges;
}

Ranges ranges_of(const std::vector<Cut>& cuts, std::int64_t size, const Mesh& mesh, std::int64_t rank) {
  Ranges held;
  append(held, {0, size});
  for (const Cut& cut : cuts) held = select(held, apply(cut, count(held), mesh, rank));
  return held;
}

bool Member::is_on(const Mesh& mesh, std::int64_t rank) const {
  Range held{0, count};
  for (const std::string& axis : axes) held = deal(held, mesh.size(axis), mesh.coordinate(rank, axis));
  return held.begin <= index && index < held.end;
}

Region region_of(const Spec& spec, const Shape& shape, const Mesh& mesh, std::int64_t rank) {
  if (spec.dims.size() != shape.size()) {
    throw Error(fmt::format("the spec {} does not fit the shape {}", to_string(spec), bracketed(shape)));
  }
  Region region(shape.size());
  for (std::size_t d = 0; d < shape.size(); ++d) region[d] = ranges_of(spec.dims[d], shape[d], mesh, rank);
  return region;
}

std::vector<std::string> cut_axes(const Spec& spec) {
  std::vector<std::string> axes;
  for (const auto& cuts : spec.dims) {
    for (const Cut& cut : cuts) axes.insert(axes.end(), cut.axes.begin(), cut.axes.end());
  }
  return axes;
}

std::string to_string(const Spec& spec) {
  std::vector<std::string> dims;
  for (const auto& cuts : spec.dims) {
    std::vector<std::string> steps;
    steps.reserve(cuts.size());
    for (const Cut& cut : cuts) steps.push_back(to_string(cut));
    dims.push_back(steps.empty() ? "whole" : join(steps, " then "));
  }
  return fmt::format("[{}]{}", join(dims), spec.partial.empty() ? "" : " partial over " + join(spec.partial, "×"));
}

Dim Dim::of_units(std::int64_t count, std::int64_t width, std::string noun) {
  if (count > max_units)
    throw Error(fmt::format("{} {} are more than the limit of {}", with_commas(count), noun, with_commas(max_units)));
  return {checked_multiply(count, width), {.parts = {{.units = count}}}, std::move(noun)};
}

Dim Dim::following(const Dim& leader, std::int64_t count, std::int64_t width) {
  Dim dim = of_units(count, width, leader.noun);
  const std::int64_t leaders = leader.grain.parts.front().units;
  if (leaders != count) dim.grain.parts.front().leaders = leaders;
  return dim;
}

Dim Dim::fused(const std::vector<Dim>& dims, std::int64_t rounds) {
  Dim all{0, {.parts = {}, .rounds = rounds}, dims.front().noun};
  std::int64_t common = 0;
  for (const Dim& dim : dims) common = std::gcd(common, dim.size);
  for (const Dim& dim : dims) {
    if (dim.grain.parts.size() != 1 || dim.size == 0 || dim.size % rounds != 0) {
      throw Error(fmt::format("a dim of {} cannot be fused with others in {}", dim.size, plural(rounds, "round")));
    }
    all.size = checked_add(all.size, dim.size);
    all.grain.parts.push_back(dim.grain.parts.front());
    all.grain.parts.back().share = dim.size / common;
  }
  return all;
}

}  // namespace shardwright
