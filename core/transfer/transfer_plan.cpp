#include <fmt/format.h>

#include <map>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/transfer.hpp>
#include <tuple>
#include <unordered_map>

#include "base/tensor_pattern.hpp"
#include "transfer/patches.hpp"

namespace shardwright {
namespace {

using SideTensor = TransferSide::Tensor;

/// A patch, and the tensor that it lies in.
struct Placed {
  const SideTensor* tensor;
  Patch patch;
};

/// What patches that lie alike share. The tiles count parcels in place of ranks.
struct Tiling {
  std::vector<Parcel> held;
  std::vector<Parcel> wanted;
  std::vector<Tile> tiles;
};

std::vector<Patch> patches_in(const SideTensor& tensor) {
  if (tensor.content != TransferSide::Content::model) return {};
  return tensor.patches.empty() ? std::vector{whole_patch(tensor.name, tensor.shape)} : tensor.patches;
}

const std::string& first_name(const TransferSide& side, const std::string& name) {
  const auto tie = side.ties.find(name);
  return tie == side.ties.end() ? name : tie->second;
}

Holdings logical_regions(const std::vector<Parcel>& parcels) {
  Holdings regions;
  for (const Parcel& parcel : parcels) regions.emplace_back(parcel.region());
  return regions;
}

Error transfer_refusal(const std::string& name, const std::string& cause, const std::string& works) {
  return Error(fmt::format("cannot plan the transfer of {}", name), {.cause = cause, .works = works});
}

std::set<const SideTensor*> tensors_named(const TransferSide& side, const std::vector<std::string>& patterns,
                                          std::string_view which) {
  std::set<const SideTensor*> named;
  for (const std::string& pattern : patterns) {
    bool is_found = false;
    for (const SideTensor& tensor : side.tensors) {
      if (!names_tensor(pattern, tensor.name)) continue;
      named.insert(&tensor);
      is_found = true;
    }
    if (!is_found) {
      throw Error(fmt::format("no tensor of the {} matches `{}`", which, pattern),
                  {.works = "a tensor's name, or a module's; `*` is one name or part of one, and `**` many"});
    }
  }
  return named;
}

void require_colocation(const Shape& colocated, std::int64_t sources, std::int64_t targets) {
  const auto is_rank = [&](std::int64_t rank) { return rank >= -1 && rank < sources; };
  if (colocated.empty() || (std::ssize(colocated) == targets && std::ranges::all_of(colocated, is_rank))) return;
  throw Error(
      "cannot plan the transfer: the list of colocated ranks does not fit the meshes",
      {.works = fmt::format("for each of the {} target ranks a source rank below {}, or -1", targets, sources)});
}

class TransferPlanner {
 public:
  TransferPlanner(const TransferSide& source, const TransferSide& target, const TransferOptions& options)
      : source_(source),
        target_(target),
        options_(options),
        dropped_(tensors_named(source, options.drop, "source")),
        senders_(source.ranks) {
    require_colocation(options.colocated, source.ranks, target.ranks);
    for (const SideTensor& tensor : source.tensors) {
      if (dropped_.contains(&tensor)) transfer_.dropped.push_back(tensor.name);
      for (Patch& patch : dropped_.contains(&tensor) ? std::vector<Patch>() : patches_in(tensor)) {
        std::vector<Placed>& holders = holders_[first_name(source, patch.logical)];
        holders.push_back({&tensor, std::move(patch)});
      }
    }
    const std::set<const SideTensor*> kept = tensors_named(target, options.keep, "target");
    for (const SideTensor& tensor : target.tensors)
      kept.contains(&tensor) || tensor.content == TransferSide::Content::constant ? keep(tensor) : fill(tensor);
  }

  /// Both sides' strays are named together, since one is often the other under another name.
  Transfer finish(bool may_pass_over) {
    const std::vector<std::string> unused = may_pass_over ? std::vector<std::string>() : unused_tensors();
    const std::string spare = some_of(fold_numbered(unused), 6);
    if (!unfilled_.empty()) {
      throw transfer_refusal(
          some_of(fold_numbered(unfilled_), 6),
          "the source has no such tensor" + (unused.empty() ? "" : "; and the target has no place for " + spare),
          "two sides of one model, with its config and each one's format; or `keep`, to leave these as they are");
    }
    if (!unused.empty())
      throw transfer_refusal(spare, "the target has no place for it", "`drop`, with its name, to leave it behind");
    return std::move(transfer_);
  }

 private:
  /// The source's name for what a patch of the target holds.
  const std::string& wanted_by(const Patch& patch) const {
    return first_name(source_, first_name(target_, patch.logical));
  }

  void keep(const SideTensor& tensor) {
    transfer_.kept.push_back(tensor.name);
    for (const Patch& patch : patches_in(tensor)) used_.insert(wanted_by(patch));
  }

  void fill(const SideTensor& tensor) {
    if (tensor.content == TransferSide::Content::computed) {
      throw transfer_refusal(tensor.name, "the target computes it from the model's values, which no copy does",
                             "`keep`, with its name, to leave it as it is");
    }
    const std::vector<Patch> patches = patches_in(tensor);
    for (const Patch& patch : patches) used_.insert(wanted_by(patch));
    if (const SideTensor* twin = twin_of(tensor)) {
      const Patch all = whole_patch(tensor.name, tensor.shape);
      return copy({{twin, all}}, {&tensor, all});
    }
    for (const Patch& patch : patches) {
      if (patch.logical.empty()) {
        clear({&tensor, patch});
      } else if (const auto found = holders_.find(wanted_by(patch)); found != holders_.end()) {
        copy(found->second, {&tensor, patch});
      } else if (unfilled_.empty() || unfilled_.back() != tensor.name) {
        unfilled_.push_back(tensor.name);
      }
    }
  }

  /// A tensor that is made of the same patches goes as a whole, in far fewer copies.
  const SideTensor* twin_of(const SideTensor& tensor) const {
    const auto found = tensor.patches.size() > 1 ? holders_.find(wanted_by(tensor.patches.front())) : holders_.end();
    if (found == holders_.end()) return nullptr;
    const SideTensor* other = found->second.front().tensor;
    return other->shape == tensor.shape && other->patches == tensor.patches ? other : nullptr;
  }

  void clear(const Placed& zeros) {
    std::vector<Parcel> parcels;
    add_parcels(0, zeros.patch, *zeros.tensor->regions, parcels);
    for (const Parcel& parcel : parcels) {
      if (!is_listed(-1, parcel.rank)) continue;
      for (Transfer::Copy& one : copies_between(parcel.region(), parcel, parcel))
        transfer_.zeros.push_back({zeros.tensor->name, parcel.rank, std::move(one.target_box)});
    }
  }

  static void require_fit(const Placed& from, const Placed& to) {
    if (from.patch.logical_shape != to.patch.logical_shape) {
      throw transfer_refusal(to.tensor->name,
                             fmt::format("{} is {} in the source and {} in the target",
                                         to.patch.logical == to.tensor->name ? "it" : to.patch.logical,
                                         bracketed(from.patch.logical_shape), bracketed(to.patch.logical_shape)),
                             "two sides of one model; for tensors that are a rank's shards, the job that cut them");
    }
    if (!from.patch.values.empty() && from.patch.values != to.patch.values) {
      throw transfer_refusal(to.tensor->name,
                             fmt::format("the source's {} holds {} in its place", from.tensor->name, from.patch.values),
                             "`keep`, with its name, to leave it as it is");
    }
  }

  const Tiling& tiling_of(const std::vector<Placed>& holders, const Placed& to) {
    std::vector<Lie> lies{{to.tensor->regions.get(), to.patch.dims}};
    for (const Placed& from : holders) lies.emplace_back(from.tensor->regions.get(), from.patch.dims);
    const auto [entry, is_new] = tilings_.try_emplace(std::move(lies));
    Tiling& tiling = entry->second;
    if (!is_new) return tiling;
    for (std::size_t h = 0; h < holders.size(); ++h)
      add_parcels(h, holders[h].patch, *holders[h].tensor->regions, tiling.held);
    std::ranges::stable_sort(tiling.held, {}, &Parcel::rank);
    add_parcels(0, to.patch, *to.tensor->regions, tiling.wanted);
    tiling.tiles =
        tiles_between(to.patch.logical_shape.size(), logical_regions(tiling.held), logical_regions(tiling.wanted));
    return tiling;
  }

  void copy(const std::vector<Placed>& holders, const Placed& to) {
    for (const Placed& from : holders) require_fit(from, to);
    const Tiling& tiling = tiling_of(holders, to);
    for (const Tile& tile : tiling.tiles) {
      if (tile.holders.empty())
        throw transfer_refusal(to.tensor->name, "no rank of the source holds some of it", "all of the source's ranks");
      Shape ranks;
      for (const std::int64_t holder : tile.holders) ranks.push_back(tiling.held[holder].rank);
      for (const std::int64_t wanter : tile.wanters) {
        const Parcel& wanted = tiling.wanted[wanter];
        const std::int64_t sender =
            senders_.choose(ranks, options_.colocated.empty() ? -1 : options_.colocated[wanted.rank],
                            count(tile.region) * bits_of(holders.front().tensor->dtype));
        if (!is_listed(sender, wanted.rank)) continue;
        const Parcel& held = tiling.held[tile.holders[std::ranges::lower_bound(ranks, sender) - ranks.begin()]];
        add(copies_between(tile.region, held, wanted), holders[held.number], to);
      }
    }
  }

  void add(std::vector<Transfer::Copy> copies, const Placed& from, const Placed& to) {
    for (Transfer::Copy& one : copies) {
      one.tensor = to.tensor->name;
      if (from.tensor->name != one.tensor) one.source_tensor = from.tensor->name;
      if (from.patch.values.empty()) one.values = to.patch.values;
      transfer_.copies.push_back(std::move(one));
    }
  }

  bool is_listed(std::int64_t sender, std::int64_t receiver) const {
    return (!options_.source_rank && !options_.target_rank) || (sender >= 0 && options_.source_rank == sender) ||
           options_.target_rank == receiver;
  }

  std::vector<std::string> unused_tensors() const {
    const auto is_unused = [&](const Patch& patch) {
      return !patch.logical.empty() && !used_.contains(first_name(source_, patch.logical));
    };
    std::vector<std::string> names;
    for (const SideTensor& tensor : source_.tensors) {
      if (dropped_.contains(&tensor)) continue;
      if (tensor.content == TransferSide::Content::computed || std::ranges::any_of(patches_in(tensor), is_unused))
        names.push_back(tensor.name);
    }
    return names;
  }

  using Lie = std::pair<const Holdings*, std::vector<Patch::Stretch>>;

  const TransferSide& source_;
  const TransferSide& target_;
  const TransferOptions& options_;
  std::set<const SideTensor*> dropped_;
  /// By logical name.
  std::unordered_map<std::string, std::vector<Placed>> holders_;
  std::set<std::string> used_;
  std::vector<std::string> unfilled_;
  std::map<std::vector<Lie>, Tiling> tilings_;
  Senders senders_;
  Transfer transfer_;
};

}  // namespace

TransferSide side_of(const Plan& plan) {
  std::map<std::tuple<const Shape&, const Spec&, const Shape&, const Member&>, std::shared_ptr<Holdings>> alike;
  TransferSide side{plan.mesh.ranks(), {}, plan.ties};
  for (const PlannedTensor& tensor : plan.tensors) {
    std::shared_ptr<Holdings>& regions = alike[{tensor.shape, tensor.spec, tensor.stages, tensor.member}];
    if (!regions) {
      regions = std::make_shared<Holdings>();
      for (std::int64_t rank = 0; rank < side.ranks; ++rank) regions->push_back(plan.region(tensor, rank));
    }
    side.tensors.push_back({tensor.name, tensor.dtype, tensor.shape, regions});
  }
  return side;
}

Transfer plan_transfer(const TransferSide& source, const TransferSide& target, const TransferOptions& options) {
  return TransferPlanner(source, target, options).finish(false);
}

Transfer plan_transfer(const Plan& source, const Plan& target, const std::vector<std::int64_t>& colocated) {
  TransferSide from = side_of(source);
  TransferSide to = side_of(target);
  // Tensors are matched by their own names alone.
  from.ties = to.ties = {};
  return TransferPlanner(from, to, {.colocated = colocated}).finish(true);
}

}  // namespace shardwright
