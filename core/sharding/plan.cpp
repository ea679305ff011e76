#include <shardwright/error.hpp>
#include <shardwright/plan.hpp>
#include <shardwright/text.hpp>

namespace shardwright {

std::optional<Region> Plan::region(const PlannedTensor& tensor, std::int64_t rank) const {
  if (rank < 0 || rank >= mesh.ranks())
    throw Error("there is no rank " + std::to_string(rank) + " among " + plural(mesh.ranks(), "rank"));
  if (!contains(tensor.stages, mesh.coordinate(rank, "pp")) || !tensor.member.is_on(mesh, rank)) return std::nullopt;
  return region_of(tensor.spec, tensor.shape, mesh, rank);
}

}  // namespace shardwright
