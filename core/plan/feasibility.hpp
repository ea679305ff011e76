// Whether a mesh can cut every tensor as its spec says, and if not, which meshes can.
#pragma once

#include <shardwright/error.hpp>

#include "plan/planner.hpp"

namespace shardwright {

/// The model is sound, but this mesh cannot cut it.
struct Infeasible final : Error {
  using Error::Error;
};

/// The sizes of `axis` that give every rank an equal share of each block.
Shape even_sizes(const Module& root, const Mesh& mesh, const std::string& axis);

/// `sizes` is the job's [mesh] table, for errors to point at.
void require_feasible(const PlannedModel& planned, const Data& sizes);

}  // namespace shardwright
