// Whether a mesh can cut every tensor as its spec says, and if not, which meshes can.
#pragma once

#include <shardwright/planner.hpp>

#include "plan/load.hpp"

namespace shardwright {

/// The public one, for a caller that has grouped the plan's tensors already.
void require_feasible(const Model& model, const Plan& plan, const Choices& choices, const Alike& alike);

/// Why the ranks along `axis` cannot have equal shards of a tensor; empty if they can.
std::string unevenness(const PlannedTensor& tensor, const std::string& axis, const Mesh& mesh);

/// Empty if the job did not give that axis.
std::string origin_of_axis(const Choices& choices, const std::string& axis);

}  // namespace shardwright
