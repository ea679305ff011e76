// Turning a plan from `balance` into the layout of `plan` and `split`.
#pragma once

#include <shardwright/registry.hpp>

namespace shardwright {

/// The job's settings, with the layout of the stage plan that they name filled in.
Data with_stage_plan(const Data& settings, const Registry& registry);

}  // namespace shardwright
