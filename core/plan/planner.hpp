// Planning where the cuts are given: by a checkpoint, or by a naming. The rest is in the public header.
#pragma once

#include <shardwright/planner.hpp>

namespace shardwright {

/// The first member of a stack, in a model that lacks the others.
struct FirstMember {
  /// Its stretch of the model's tensors.
  std::size_t start = 0;
  std::size_t size = 0;
  std::int64_t members = 0;
  /// Where the 0 that numbers it stands in their names.
  std::size_t number_at = 0;

  auto operator<=>(const FirstMember&) const = default;
};

std::size_t count_with_later_members(std::size_t tensors, const std::vector<FirstMember>& firsts);

/// The plan of the whole model, but for Plan::unstored. `firsts` ascend.
Plan plan_abridged(const Registry& registry, const Model& model, const std::vector<FirstMember>& firsts,
                   const Mesh& mesh, const Choices& choices);

/// Those of the job's strategy.
Modes chosen_modes(const Registry& registry, const Model& model, const Mesh& mesh, const Choices& choices);

/// For Choices::given: the cuts that the tensors which nothing describes had in `stored`, as far as they suit `mesh`.
std::vector<PlannedTensor> cuts_to_keep(const Model& model, const Plan& stored, const Mesh& mesh);

/// For tensors that form no model, and have the cuts that they come with. They stay in order, and lie on every stage.
Plan plan_given(const Registry& registry, std::vector<PlannedTensor> tensors, const Mesh& mesh);

/// The model under the plan that its checkpoint was written by. `more` adds axes that cut no weights.
Plan adopt_plan(const Registry& registry, const Model& model, const Plan& stored, const Mesh& more);

}  // namespace shardwright
