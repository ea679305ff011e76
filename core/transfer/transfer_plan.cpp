#include <fmt/format.h>

#include <map>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/transfer.hpp>
#include <tuple>
#include <unordered_map>

#include "transfer/runs.hpp"
#include "transfer/tiles.hpp"

namespace shardwright {
namespace {

/// What tensors that lie alike share.
struct Tiling {
  Holdings held;
  Holdings wanted;
  std::vector<Tile> tiles;
};

Holdings holdings_of(const Plan& plan, const PlannedTensor& tensor) {
  Holdings holdings;
  for (std::int64_t rank = 0; rank < plan.mesh.ranks(); ++rank) holdings.push_back(plan.region(tensor, rank));
  return holdings;
}

/// The fewest stretches of one dim that are contiguous in both shards.
std::vector<Runs::Run> stretches_of(const Ranges& what, const Ranges& held, const Ranges& wanted) {
  std::vector<Runs::Run> stretches;
  Runs({what}, {held}, {wanted}).for_each([&](Runs::Run run) {
    Runs::Run* last = stretches.empty() ? nullptr : &stretches.back();
    if (last != nullptr && last->from + last->size == run.from && last->to + last->size == run.to) {
      last->size += run.size;
    } else {
      stretches.push_back(run);
    }
  });
  return stretches;
}

/// Gives `copy` its boxes: one copy for each choice of a stretch in each dim.
std::vector<Transfer::Copy> boxed(Transfer::Copy copy, const Region& what, const Region& held, const Region& wanted) {
  std::vector<Transfer::Copy> copies{std::move(copy)};
  for (std::size_t d = 0; d < what.size(); ++d) {
    const std::vector<Runs::Run> stretches = stretches_of(what[d], held[d], wanted[d]);
    std::vector<Transfer::Copy> longer;
    for (const Transfer::Copy& start : copies) {
      for (const Runs::Run& stretch : stretches) {
        longer.push_back(start);
        longer.back().source_box.push_back({stretch.from, stretch.from + stretch.size});
        longer.back().target_box.push_back({stretch.to, stretch.to + stretch.size});
      }
    }
    copies = std::move(longer);
  }
  return copies;
}

void require_colocation(const Shape& colocated, const Mesh& source, const Mesh& target) {
  const auto is_rank = [&](std::int64_t rank) { return rank >= -1 && rank < source.ranks(); };
  if (colocated.empty() || (std::ssize(colocated) == target.ranks() && std::ranges::all_of(colocated, is_rank))) return;
  throw Error("cannot plan the transfer: the list of colocated ranks does not fit the meshes",
              {.works = fmt::format("for each of the {} target ranks a source rank below {}, or -1", target.ranks(),
                                    source.ranks())});
}

Data box_data(const Transfer::Box& box) {
  Data::List ranges;
  for (const Range& range : box) ranges.emplace_back(Shape{range.begin, range.end});
  return ranges;
}

}  // namespace

Transfer plan_transfer(const Plan& source, const Plan& target, const std::vector<std::int64_t>& colocated) {
  require_colocation(colocated, source.mesh, target.mesh);
  std::unordered_map<std::string_view, const PlannedTensor*> sources;
  for (const PlannedTensor& tensor : source.tensors) sources[tensor.name] = &tensor;

  using Lie = std::tuple<const Shape&, const Spec&, const Shape&, const Member&>;
  const auto lie_of = [](const PlannedTensor& one) { return Lie(one.shape, one.spec, one.stages, one.member); };
  std::map<std::pair<Lie, Lie>, Tiling> tilings;
  Senders senders(source.mesh.ranks());
  Transfer transfer;
  for (const PlannedTensor& to : target.tensors) {
    const auto refusal = [&](const std::string& cause) {
      return Error(fmt::format("cannot plan the transfer of {}", to.name),
                   {.cause = cause, .works = "two plans of one model"});
    };
    if (!sources.contains(to.name)) throw refusal("the source has no such tensor");
    const PlannedTensor& from = *sources.at(to.name);
    if (from.shape != to.shape)
      throw refusal(
          fmt::format("it is {} in the source and {} in the target", bracketed(from.shape), bracketed(to.shape)));

    const auto [entry, is_new] = tilings.try_emplace({lie_of(from), lie_of(to)});
    auto& [held, wanted, tiles] = entry->second;
    if (is_new) {
      held = holdings_of(source, from);
      wanted = holdings_of(target, to);
      tiles = tiles_between(to.shape.size(), held, wanted);
    }
    for (const Tile& tile : tiles) {
      if (tile.holders.empty()) throw refusal("no rank of the source holds some of it");
      for (const std::int64_t receiver : tile.wanters) {
        const std::int64_t sender = senders.choose(tile.holders, colocated.empty() ? -1 : colocated[receiver],
                                                   count(tile.region) * bits_of(from.dtype));
        std::ranges::move(boxed({to.name, sender, {}, receiver, {}}, tile.region, *held[sender], *wanted[receiver]),
                          std::back_inserter(transfer.copies));
      }
    }
  }
  return transfer;
}

Data to_data(const Transfer& transfer) {
  Data::List copies;
  for (const Transfer::Copy& copy : transfer.copies) {
    copies.push_back({{"tensor", copy.tensor},
                      {"source_rank", copy.source_rank},
                      {"source_box", box_data(copy.source_box)},
                      {"target_rank", copy.target_rank},
                      {"target_box", box_data(copy.target_box)}});
  }
  return copies;
}

}  // namespace shardwright
