// Whether a mesh can cut every tensor as its spec says, and if not, which meshes can.
#pragma once

#include <memory>
#include <shardwright/error.hpp>
#include <shardwright/module.hpp>
#include <shardwright/plan.hpp>
#include <vector>

namespace shardwright {

/// The model is sound, but this mesh cannot cut it.
struct Infeasible final : Error {
  using Error::Error;
};

/// The sizes of `axis` that give every rank an equal share of each block.
Shape even_sizes(const Module& root, const Mesh& mesh, const std::string& axis);

/// `parameters` go with the plan's tensors, one each. `sizes` is the job's [mesh] table, for errors to point at.
void require_feasible(const Plan& plan, const std::vector<std::shared_ptr<Parameter>>& parameters, const Data& sizes);

}  // namespace shardwright
