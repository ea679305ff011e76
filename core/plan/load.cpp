#include "plan/load.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <shardwright/checked.hpp>
#include <shardwright/planner.hpp>
#include <tuple>

namespace shardwright {

Alike alike_tensors(const Plan& plan) {
  Alike groups;
  std::map<std::tuple<const DType&, const Shape&, const Spec&, const std::int64_t&, const std::vector<std::string>&>,
           std::size_t>
      numbers;
  for (std::size_t t = 0; t < plan.tensors.size(); ++t) {
    const PlannedTensor& tensor = plan.tensors[t];
    const auto [number, is_new] = numbers.try_emplace(
        std::tie(tensor.dtype, tensor.shape, tensor.spec, tensor.member.count, tensor.member.axes), groups.size());
    if (is_new) groups.emplace_back();
    groups[number->second].push_back(t);
  }
  return groups;
}

std::pair<Shape, Shape> shard_sizes(const PlannedTensor& tensor, const Mesh& mesh) {
  const Mesh stored = mesh.stored();
  Shape least = tensor.shape;
  Shape most(tensor.shape.size());
  for (std::int64_t rank = 0; rank < stored.ranks() / stored.size("pp"); ++rank) {
    const Shape shape = shape_of(region_of(tensor.spec, tensor.shape, stored, rank));
    for (std::size_t d = 0; d < shape.size(); ++d) {
      least[d] = std::min(least[d], shape[d]);
      most[d] = std::max(most[d], shape[d]);
    }
  }
  return {least, most};
}

std::vector<std::int64_t> bytes_per_rank(const Plan& plan, const Alike& alike) {
  const Mesh mesh = plan.mesh.stored();
  const std::int64_t per_stage = mesh.ranks() / mesh.size("pp");
  std::vector<std::int64_t> bytes(static_cast<std::size_t>(mesh.ranks()));
  for (const auto& group : alike) {
    // For each stage, how many tensors it has at each place of the stack.
    std::map<std::int64_t, std::map<std::int64_t, std::int64_t>> on_stage;
    for (const std::size_t t : group) {
      for (const std::int64_t stage : plan.tensors[t].stages) ++on_stage[stage][plan.tensors[t].member.index];
    }
    const PlannedTensor& tensor = plan.tensors[group.front()];
    for (std::int64_t rank = 0; rank < per_stage; ++rank) {
      const std::int64_t size = bytes_of(tensor.dtype, count(region_of(tensor.spec, tensor.shape, mesh, rank)));
      const Ranges held = ranges_of({tensor.member.cut()}, tensor.member.count, mesh, rank);
      if (held.empty()) continue;
      for (const auto& [stage, at] : on_stage) {
        const std::int64_t tensors =
            std::accumulate(at.lower_bound(held.front().begin), at.lower_bound(held.front().end), std::int64_t{0},
                            [](std::int64_t sum, const auto& place) { return sum + place.second; });
        std::int64_t& total = bytes[static_cast<std::size_t>(mesh.neighbour(rank, "pp", stage))];
        total = checked_add(total, checked_multiply(size, tensors));
      }
    }
  }
  return bytes;
}

std::vector<std::int64_t> bytes_per_rank(const Plan& plan) { return bytes_per_rank(plan, alike_tensors(plan)); }

double imbalance(const std::vector<std::int64_t>& loads) {
  const double mean = std::accumulate(loads.begin(), loads.end(), 0.0) / static_cast<double>(loads.size());
  return mean > 0 ? static_cast<double>(std::ranges::max(loads)) / mean - 1 : 0;
}

}  // namespace shardwright
