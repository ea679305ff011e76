// Planning where the cuts are given: by a checkpoint, or by a naming. The rest is in the public header.
#pragma once

#include <shardwright/planner.hpp>

namespace shardwright {

/// Those of the job's strategy.
Modes chosen_modes(const Registry& registry, const Model& model, const Mesh& mesh, const Choices& choices);

/// For Choices::given: the cuts that the tensors which nothing describes had in `stored`, as far as they suit `mesh`.
std::vector<PlannedTensor> cuts_to_keep(const Model& model, const Plan& stored, const Mesh& mesh);

/// For tensors that form no model, and have the cuts that they come with. They stay in order, and lie on every stage.
Plan plan_given(const Registry& registry, std::vector<PlannedTensor> tensors, const Mesh& mesh);

/// The model under the plan that its checkpoint was written by. `more` adds axes that cut no weights.
Plan adopt_plan(const Registry& registry, const Model& model, const Plan& stored, const Mesh& more);

}  // namespace shardwright
