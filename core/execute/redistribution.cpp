#include "execute/redistribution.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "transfer/tiles.hpp"

namespace shardwright {
namespace {

using Ranks = std::vector<std::int64_t>;

class Router {
 public:
  Router(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh)
      : shape_(shape), from_(from), to_(to), mesh_(mesh), reduced_(from.partial), senders_(mesh.ranks()) {
    std::erase_if(reduced_, [&](const std::string& axis) { return contains(to.partial, axis); });
    plan_.terms = mesh.size(reduced_);
  }

  Redistribution route(const std::vector<std::string>& axes) && {
    std::map<std::int64_t, Ranks> groups;
    for (std::int64_t rank = 0; rank < mesh_.ranks(); ++rank) groups[first_along(axes, rank)].push_back(rank);
    for (const auto& [first, group] : groups) route_within(group);
    return std::move(plan_);
  }

 private:
  std::int64_t first_along(const std::vector<std::string>& axes, std::int64_t rank) const {
    for (const std::string& axis : axes) rank = mesh_.neighbour(rank, axis, 0);
    return rank;
  }

  void route_within(const Ranks& group) {
    Holdings held;
    Holdings wanted;
    for (const std::int64_t rank : group) {
      held.emplace_back(region_of(from_, shape_, mesh_, rank));
      wanted.emplace_back(region_of(to_, shape_, mesh_, rank));
    }
    for (Tile& tile : tiles_between(shape_.size(), held, wanted)) {
      for (Ranks* ranks : {&tile.holders, &tile.wanters}) {
        for (std::int64_t& rank : *ranks) rank = group[rank];
      }
      plan_.tiles.push_back(std::move(tile.region));
      serve(tile.holders, tile.wanters);
    }
  }

  void serve(const Ranks& holders, const Ranks& wanters) {
    std::map<std::int64_t, Ranks> terms;
    for (const std::int64_t rank : holders) terms[rank - first_along(reduced_, rank)].push_back(rank);
    if (std::ssize(terms) != plan_.terms)
      throw Error(fmt::format("a collective's group cannot make {} from {}", to_string(to_), to_string(from_)));

    const std::size_t tile = plan_.tiles.size() - 1;
    const Range all{0, count(plan_.tiles.back())};
    const auto collect = [&](std::int64_t receiver, Range elements) {
      for (const auto& [term, ranks] : terms)
        plan_.collect.push_back(
            {senders_.choose(ranks, receiver, elements.size()), receiver, tile, elements, term > 0});
    };
    if (plan_.terms == 1) {
      for (const std::int64_t rank : wanters) collect(rank, all);
      return;
    }
    Ranks owners;
    std::ranges::set_intersection(holders, wanters, std::back_inserter(owners));
    if (owners.empty()) owners = wanters;
    for (std::int64_t o = 0; o < std::ssize(owners); ++o) {
      const Range share = deal(all, std::ssize(owners), o);
      if (share.size() == 0) continue;
      collect(owners[o], share);
      for (const std::int64_t rank : wanters) {
        if (rank != owners[o]) plan_.spread.push_back({owners[o], rank, tile, share});
      }
    }
  }

  const Shape& shape_;
  const Spec& from_;
  const Spec& to_;
  const Mesh& mesh_;
  std::vector<std::string> reduced_;
  Senders senders_;
  Redistribution plan_;
};

}  // namespace

Redistribution plan_redistribution(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh,
                                   const std::vector<std::string>& axes) {
  return Router(shape, from, to, mesh).route(axes);
}

}  // namespace shardwright
