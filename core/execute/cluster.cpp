#include "execute/cluster.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/file.hpp"
#include "transfer/runs.hpp"

namespace shardwright {
namespace {

using Copy = Redistribution::Copy;

Mesh one_stage_of(const Mesh& mesh) {
  std::vector<Axis> axes = mesh.axes();
  std::erase_if(axes, [](const Axis& axis) { return axis.name == "pp"; });
  return Mesh(std::move(axes));
}

/// `from` may be unaligned, in a message.
void combine(std::byte* to, const std::byte* from, std::int64_t elements, Reduction reduction, float weight) {
  auto* sums = reinterpret_cast<float*>(to);
  const auto term = [from](std::int64_t i) {
    float value = 0;
    std::memcpy(&value, from + i * std::int64_t{sizeof value}, sizeof value);
    return value;
  };
  if (reduction == Reduction::max) {
    for (std::int64_t i = 0; i < elements; ++i) sums[i] = std::isnan(term(i)) ? term(i) : std::max(sums[i], term(i));
  } else {
    for (std::int64_t i = 0; i < elements; ++i) sums[i] += weight * term(i);
  }
}

/// Puts one term in its place: the first as it is, and later ones combined with it.
void deliver(std::byte* to, const std::byte* from, std::int64_t elements, DType dtype, bool combines,
             Reduction reduction, std::int64_t terms) {
  const bool is_mean = reduction == Reduction::avg && terms > 1;
  const auto size = static_cast<std::size_t>(elements * bits_of(dtype) / 8);
  if (!combines && !is_mean) {
    std::copy_n(from, size, to);
    return;
  }
  if (!combines) std::fill_n(to, size, std::byte{0});
  combine(to, from, elements, reduction, is_mean ? 1 / static_cast<float>(terms) : 1);
}

/// The runs of a copy's own elements, between arrays that hold `from` and `to`.
template <class Visit>
void for_each_run(const Copy& copy, const Region& tile, const Region& from, const Region& to, Visit visit) {
  std::int64_t passed = 0;
  Runs(tile, from, to).for_each([&](Runs::Run run) {
    const std::int64_t skip = std::max<std::int64_t>(0, copy.elements.begin - passed);
    const std::int64_t end = std::min(run.size, copy.elements.end - passed);
    if (skip < end) visit(Runs::Run{run.from + skip, run.to + skip, end - skip});
    passed += run.size;
  });
}

}  // namespace

Cluster::Cluster(Mesh mesh, ProcessGroup& processes, ThreadPool& pool, Memory& memory)
    : mesh_(std::move(mesh)), stage_mesh_(one_stage_of(mesh_)), processes_(processes), pool_(pool), memory_(memory) {
  const auto share = [&](std::size_t process) {
    return deal({0, mesh_.ranks()}, static_cast<std::int64_t>(processes.size()), static_cast<std::int64_t>(process));
  };
  for (std::size_t process = 0; process < processes.size(); ++process) first_ranks_.push_back(share(process).begin);
  local_ = share(processes.index());
}

Range Cluster::local_on(std::int64_t stage) const {
  const std::int64_t begin = std::max(local_.begin, stage * stage_mesh_.ranks());
  return {begin, std::max(begin, std::min(local_.end, (stage + 1) * stage_mesh_.ranks()))};
}

std::size_t Cluster::process_of(std::int64_t rank) const {
  return static_cast<std::size_t>(std::ranges::upper_bound(first_ranks_, rank) - first_ranks_.begin() - 1);
}

Parts Cluster::communicate(const Parts& parts, const ValueType& from, const ValueType& to,
                           const std::vector<std::string>& axes) {
  const auto [entry, is_new] = plans_.try_emplace({from.shape, from.spec, to.spec, axes});
  if (is_new) entry->second = plan_redistribution(from.shape, from.spec, to.spec, stage_mesh_, axes);
  const Redistribution& plan = entry->second;
  Parts result(parts.size());
  for (std::int64_t rank = local_on(to.stage).begin; rank < local_on(to.stage).end; ++rank) {
    result[rank - local_.begin] = memory_.take(bytes_of(to.dtype, count(region_of(to.spec, to.shape, mesh_, rank))));
  }
  const Side target{result, to, to.stage * stage_mesh_.ranks()};
  run_copies(plan.collect, plan, {parts, from, from.stage * stage_mesh_.ranks()}, target, from.spec.reduction);
  run_copies(plan.spread, plan, target, target, Reduction::sum);
  return result;
}

void Cluster::run_copies(const std::vector<Copy>& copies, const Redistribution& plan, const Side& from, const Side& to,
                         Reduction reduction) {
  const DType dtype = from.type.dtype;
  const std::int64_t width = bits_of(dtype) / 8;
  const auto region_on = [&](const Side& side, std::int64_t rank) {
    return region_of(side.type.spec, side.type.shape, stage_mesh_, rank);
  };
  const auto array_on = [&](const Side& side, std::int64_t rank) {
    return side.parts[side.first_rank + rank - local_.begin].get();
  };

  // Copies between processes travel in one message for each pair, in the order of the plan, which both ends know.
  struct Arrival {
    const Copy* copy;
    std::size_t process;
    std::int64_t offset;
  };
  std::vector<std::string> outgoing(processes_.size());
  std::vector<std::int64_t> expected(processes_.size());
  std::vector<std::vector<Arrival>> arrivals(static_cast<std::size_t>(local_on(to.type.stage).size()));
  bool crosses = false;
  for (const Copy& copy : copies) {
    const std::size_t sender = process_of(from.first_rank + copy.from);
    const std::size_t receiver = process_of(to.first_rank + copy.to);
    crosses = crosses || sender != receiver;
    if (receiver == processes_.index()) {
      arrivals[to.first_rank + copy.to - local_on(to.type.stage).begin].push_back({&copy, sender, expected[sender]});
      expected[sender] += copy.elements.size() * width;
    } else if (sender == processes_.index()) {
      const auto* array = reinterpret_cast<const char*>(array_on(from, copy.from));
      for_each_run(copy, plan.tiles[copy.tile], region_on(from, copy.from), plan.tiles[copy.tile], [&](Runs::Run run) {
        outgoing[receiver].append(array + run.from * width, static_cast<std::size_t>(run.size * width));
      });
    }
  }
  const std::vector<std::string> incoming =
      crosses ? processes_.exchange(std::move(outgoing)) : std::vector<std::string>{};

  pool_.run(copies.empty() ? 0 : std::ssize(arrivals), [&](std::int64_t r) {
    for (const Arrival& arrival : arrivals[r]) {
      const Copy& copy = *arrival.copy;
      const Region& tile = plan.tiles[copy.tile];
      const bool is_local = arrival.process == processes_.index();
      const std::byte* source =
          is_local ? array_on(from, copy.from) : bytes_in(incoming[arrival.process]).data() + arrival.offset;
      const std::int64_t skipped = is_local ? 0 : copy.elements.begin;
      for_each_run(copy, tile, is_local ? region_on(from, copy.from) : tile, region_on(to, copy.to),
                   [&](Runs::Run run) {
                     deliver(array_on(to, copy.to) + run.to * width, source + (run.from - skipped) * width, run.size,
                             dtype, copy.combines, reduction, plan.terms);
                   });
    }
  });
}

std::vector<Held> Cluster::collect(const Parts& parts, const ValueType& type) {
  const auto size_on = [&](std::int64_t rank) {
    return bytes_of(type.dtype, count(region_of(type.spec, type.shape, mesh_, rank)));
  };
  std::string own;
  for (std::int64_t rank = local_on(type.stage).begin; rank < local_on(type.stage).end && !processes_.is_first();
       ++rank) {
    own.append(reinterpret_cast<const char*>(parts[rank - local_.begin].get()),
               static_cast<std::size_t>(size_on(rank)));
  }
  const std::vector<std::string> messages = processes_.gather(std::move(own));
  if (!processes_.is_first()) return {};

  std::vector<Held> all;
  std::map<std::int64_t, std::size_t> sums;
  std::vector<std::int64_t> offsets(processes_.size());
  for (std::int64_t rank = type.stage * stage_mesh_.ranks(); rank < (type.stage + 1) * stage_mesh_.ranks(); ++rank) {
    const std::size_t process = process_of(rank);
    const std::byte* source = process == 0 ? parts[rank].get() : bytes_in(messages[process]).data() + offsets[process];
    offsets[process] += size_on(rank);
    std::int64_t first = rank;
    for (const std::string& axis : type.spec.partial) first = mesh_.neighbour(first, axis, 0);
    const auto [sum, is_new] = sums.emplace(first, all.size());
    if (is_new) {
      const Region region = region_of(type.spec, type.shape, mesh_, rank);
      all.push_back({rank, region, {shape_of(region), type.dtype}});
    }
    HostTensor& values = all[sum->second].values;
    deliver(values.bytes.data(), source, count(values.shape), type.dtype, !is_new, type.spec.reduction,
            mesh_.size(type.spec.partial));
  }
  return all;
}

HostTensor assemble(std::vector<Held> parts, const Shape& shape, DType dtype) {
  if (parts.front().values.shape == shape) return std::move(parts.front().values);
  HostTensor tensor{shape, dtype};
  for (auto part = parts.rbegin(); part != parts.rend(); ++part)
    copy_region(part->region, dtype, part->region, part->values.bytes, whole(shape), tensor.bytes);
  return tensor;
}

}  // namespace shardwright
