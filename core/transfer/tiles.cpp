#include "transfer/tiles.hpp"

#include <algorithm>
#include <array>
#include <map>

namespace shardwright {
namespace {

using RankList = std::vector<std::int64_t>;
/// The ranks that hold some indices, and those that want them.
using Parties = std::array<RankList, 2>;

RankList ranks_in(const Holdings& holdings) {
  RankList ranks;
  for (std::int64_t rank = 0; rank < std::ssize(holdings); ++rank) {
    if (holdings[rank]) ranks.push_back(rank);
  }
  return ranks;
}

RankList ranks_in_both(const RankList& a, const RankList& b) {
  RankList both;
  std::ranges::set_intersection(a, b, std::back_inserter(both));
  return both;
}

/// Divides one dim into the sets of indices that no rank tells apart.
std::map<Parties, Ranges> divide_dim(std::size_t d, const Holdings& held, const Holdings& wanted) {
  const auto for_each_range = [&](const auto& visit) {
    for (const std::size_t side : {0, 1}) {
      const Holdings& holdings = side == 0 ? held : wanted;
      for (const std::int64_t rank : ranks_in(holdings)) {
        for (const Range& range : (*holdings[rank])[d]) visit(side, rank, range);
      }
    }
  };
  Shape edges;
  for_each_range([&](std::size_t /*side*/, std::int64_t /*rank*/, Range range) {
    edges.insert(edges.end(), {range.begin, range.end});
  });
  std::ranges::sort(edges);
  edges.erase(std::unique(edges.begin(), edges.end()), edges.end());

  std::vector<Parties> after_edge(edges.size());
  for_each_range([&](std::size_t side, std::int64_t rank, Range range) {
    for (auto edge = std::ranges::lower_bound(edges, range.begin); *edge < range.end; ++edge)
      after_edge[edge - edges.begin()][side].push_back(rank);
  });
  std::map<Parties, Ranges> sets;
  for (std::size_t e = 0; e + 1 < edges.size(); ++e) append(sets[std::move(after_edge[e])], {edges[e], edges[e + 1]});
  return sets;
}

}  // namespace

std::vector<Tile> tiles_between(std::size_t dims, const Holdings& held, const Holdings& wanted) {
  std::vector<Tile> tiles{{{}, ranks_in(held), ranks_in(wanted)}};
  if (tiles.front().wanters.empty()) return {};
  for (std::size_t d = 0; d < dims; ++d) {
    std::vector<Tile> finer;
    for (const auto& [parties, ranges] : divide_dim(d, held, wanted)) {
      for (const Tile& tile : tiles) {
        RankList wanters = ranks_in_both(tile.wanters, parties[1]);
        if (wanters.empty()) continue;
        finer.push_back({tile.region, ranks_in_both(tile.holders, parties[0]), std::move(wanters)});
        finer.back().region.push_back(ranges);
      }
    }
    tiles = std::move(finer);
  }
  return tiles;
}

std::int64_t Senders::choose(const std::vector<std::int64_t>& holders, std::int64_t local, std::int64_t size) {
  if (std::ranges::binary_search(holders, local)) return local;
  const std::int64_t sender = std::ranges::min(holders, {}, [&](std::int64_t rank) { return sent_[rank]; });
  sent_[sender] += size;
  return sender;
}

}  // namespace shardwright
