// From a module tree and a job's settings to a plan.
#pragma once

#include <shardwright/plan.hpp>

#include "plan/describe.hpp"
#include "plan/load.hpp"

namespace shardwright {

struct PlannedModel {
  Plan plan;
  std::shared_ptr<Module> root;
  /// One for each of the plan's tensors.
  std::vector<std::shared_ptr<Parameter>> parameters;
  Alike alike;
  std::vector<std::string> notes;

  /// Copies the parameters' cuts into the plan, and groups its tensors anew.
  void take_cuts();
};

/// The mesh of a job's [mesh] table, in which vpp is no axis.
Mesh mesh_in(const Data& sizes);

/// Runs the job's [[mutator]] entries, then its cast.
void run_mutators(Model& model, const Registry& registry, const Data& settings);

/// Cuts the model as `settings` say. `stored` is the plan that the checkpoint was written by, or null:
/// tensors that nothing describes now keep the cut that they had in it.
PlannedModel make_plan(const Model& model, const Registry& registry, const Data& settings, const Choices& choices,
                       const Plan* stored);

/// Gives the model the plan that its checkpoint was written by. `sizes` adds axes that cut no weights.
PlannedModel adopt_plan(const Model& model, const Registry& registry, const Plan& stored, const Data& sizes);

}  // namespace shardwright
