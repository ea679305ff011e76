#include "program/redistribution.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <shardwright/error.hpp>

#include "base/text.hpp"
#include "sharding/deal.hpp"

namespace shardwright {
namespace {

using Ranks = std::vector<std::int64_t>;

/// Some indices, with the ranks that hold them and the ranks that want them.
struct Cell {
  Region region;
  Ranks holders;
  Ranks wanters;
};

Ranks common(const Ranks& a, const Ranks& b) {
  Ranks both;
  std::ranges::set_intersection(a, b, std::back_inserter(both));
  return both;
}

/// Divides one dim into the sets of indices that no rank tells apart.
std::map<std::pair<Ranks, Ranks>, Ranges> atoms_of(std::int64_t size, const std::vector<Cut>& from,
                                                   const std::vector<Cut>& to, const Mesh& mesh) {
  std::array<std::vector<Ranges>, 2> sides;
  Shape edges;
  for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
    for (const std::size_t side : {0, 1}) {
      for (const Range& range : sides[side].emplace_back(ranges_of(side == 0 ? from : to, size, mesh, rank)))
        edges.insert(edges.end(), {range.begin, range.end});
    }
  }
  std::ranges::sort(edges);
  edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
  std::map<std::pair<Ranks, Ranks>, Ranges> atoms;
  for (std::size_t e = 1; e < edges.size(); ++e) {
    const Range stretch{edges[e - 1], edges[e]};
    std::array<Ranks, 2> ranks;
    for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
      for (const std::size_t side : {0, 1}) {
        const auto covers = [&](const Range& range) {
          return range.begin <= stretch.begin && stretch.end <= range.end;
        };
        if (std::ranges::any_of(sides[side][static_cast<std::size_t>(rank)], covers)) ranks[side].push_back(rank);
      }
    }
    append(atoms[{ranks[0], ranks[1]}], stretch);
  }
  return atoms;
}

std::vector<Cell> cells_of(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh) {
  Ranks all;
  for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) all.push_back(rank);
  std::vector<Cell> cells{{{}, all, all}};
  for (std::size_t d = 0; d < shape.size(); ++d) {
    std::vector<Cell> finer;
    for (const auto& [ranks, ranges] : atoms_of(shape[d], from.dims[d], to.dims[d], mesh)) {
      for (const Cell& cell : cells) {
        finer.push_back({cell.region, common(cell.holders, ranks.first), common(cell.wanters, ranks.second)});
        finer.back().region.push_back(ranges);
      }
    }
    cells = std::move(finer);
  }
  return cells;
}

class Router {
 public:
  Router(const Spec& from, const Spec& to, const Mesh& mesh) : mesh_(mesh) {
    const std::vector<std::string> cutting = cut_axes(from);
    const std::vector<std::string> will_cut = cut_axes(to);
    for (const Axis& axis : mesh.axes()) {
      const bool was_partial = contains(from.partial, axis.name);
      const bool stays_partial = contains(to.partial, axis.name);
      if (stays_partial && !was_partial) throw Error("a whole value cannot be made partial over " + axis.name);
      if (was_partial && !stays_partial) {
        reduced_.push_back(axis.name);
      } else if (stays_partial || (!contains(cutting, axis.name) && !contains(will_cut, axis.name))) {
        apart_.push_back(axis.name);
      }
    }
    plan_.terms = mesh.size(reduced_);
  }

  Redistribution route(std::vector<Cell> cells) && {
    for (Cell& cell : cells) {
      const std::map<std::int64_t, Ranks> holders = grouped(cell.holders, apart_);
      plan_.cells.push_back(std::move(cell.region));
      for (const auto& [group, wanters] : grouped(cell.wanters, apart_)) serve(holders.at(group), wanters);
    }
    return std::move(plan_);
  }

 private:
  std::map<std::int64_t, Ranks> grouped(const Ranks& ranks, const std::vector<std::string>& axes) const {
    std::map<std::int64_t, Ranks> groups;
    for (const std::int64_t rank : ranks) {
      std::int64_t key = 0;
      for (const std::string& axis : axes) key = key * mesh_.size(axis) + mesh_.coordinate(rank, axis);
      groups[key].push_back(rank);
    }
    return groups;
  }

  /// The rank itself if it is among them, else the one that differs from it along the fewest axes.
  std::int64_t nearest_to(std::int64_t rank, const Ranks& candidates) const {
    return std::ranges::min(candidates, {}, [&](std::int64_t other) {
      return std::ranges::count_if(mesh_.axes(), [&](const Axis& axis) {
        return mesh_.coordinate(rank, axis.name) != mesh_.coordinate(other, axis.name);
      });
    });
  }

  void serve(const Ranks& holders, const Ranks& wanters) {
    const std::size_t cell = plan_.cells.size() - 1;
    const Range all{0, count(plan_.cells.back())};
    if (plan_.terms == 1) {
      for (const std::int64_t rank : wanters) plan_.collect.push_back({nearest_to(rank, holders), rank, cell, all});
      return;
    }
    const std::map<std::int64_t, Ranks> terms = grouped(holders, reduced_);
    Ranks owners = common(holders, wanters);
    if (owners.empty()) owners = wanters;
    for (std::size_t o = 0; o < owners.size(); ++o) {
      const Range share = deal(all, std::ssize(owners), static_cast<std::int64_t>(o));
      if (share.size() == 0) continue;
      for (const auto& [term, ranks] : terms)
        plan_.collect.push_back({nearest_to(owners[o], ranks), owners[o], cell, share, term > 0});
      for (const std::int64_t rank : wanters) {
        if (rank != owners[o]) plan_.spread.push_back({owners[o], rank, cell, share});
      }
    }
  }

  const Mesh& mesh_;
  std::vector<std::string> reduced_;
  /// The axes along which ranks have nothing to say to each other.
  std::vector<std::string> apart_;
  Redistribution plan_;
};

/// Just the axes that cut either dim, so that comparing them does not take longer on a large mesh.
Mesh mesh_of(const std::vector<Cut>& a, const std::vector<Cut>& b, const Mesh& mesh) {
  const std::vector<std::string> used = cut_axes({{a, b}});
  std::vector<Axis> axes = mesh.axes();
  std::erase_if(axes, [&](const Axis& axis) { return !contains(used, axis.name); });
  return Mesh(std::move(axes));
}

/// Whether `test(a's ranges, b's ranges)` holds on every rank.
template <class Test>
bool on_every_rank(std::int64_t size, const std::vector<Cut>& a, const std::vector<Cut>& b, const Mesh& mesh,
                   Test test) {
  if (a == b) return true;
  const Mesh small = mesh_of(a, b, mesh);
  for (std::int64_t rank = 0; rank < small.ranks(); ++rank) {
    if (!test(ranges_of(a, size, small, rank), ranges_of(b, size, small, rank))) return false;
  }
  return true;
}

}  // namespace

Redistribution plan_redistribution(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh) {
  return Router(from, to, mesh).route(cells_of(shape, from, to, mesh));
}

bool lie_alike(const Shape& shape, const Spec& a, const Spec& b, const Mesh& mesh) {
  if (!std::ranges::is_permutation(a.partial, b.partial)) return false;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (!on_every_rank(shape[d], a.dims[d], b.dims[d], mesh, std::equal_to{})) return false;
  }
  return true;
}

std::vector<Collective> collectives_between(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh) {
  std::vector<Collective> all;
  const auto add = [&](const std::string& kind, const std::string& axis) {
    if (all.empty() || all.back().kind != kind) all.push_back({kind, {}});
    all.back().axes.push_back(axis);
  };
  const std::vector<std::string> will_cut = cut_axes(to);
  for (const std::string& axis : from.partial) {
    if (!contains(to.partial, axis)) add(contains(will_cut, axis) ? "reduce_scatter" : "all_reduce", axis);
  }
  for (std::size_t d = 0; d < shape.size(); ++d) {
    const auto suffices = [](const Ranges& held, const Ranges& wanted) { return intersect(held, wanted) == wanted; };
    if (on_every_rank(shape[d], from.dims[d], to.dims[d], mesh, suffices)) continue;
    // Outer axes that still cut this dim move nothing, unless they are all that there is.
    const std::vector<std::string> before = cut_axes({{from.dims[d]}});
    const std::vector<std::string> after = cut_axes({{to.dims[d]}});
    auto moved = std::ranges::mismatch(before, after).in1;
    if (moved == before.end()) moved = before.begin();
    for (; moved != before.end(); ++moved) add(contains(will_cut, *moved) ? "all_to_all" : "all_gather", *moved);
  }
  return all;
}

}  // namespace shardwright
