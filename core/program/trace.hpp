// From a planned module tree to a program: runs each layer's forward pass, and each family block's steps, on a Builder.
#pragma once

#include <shardwright/program.hpp>
#include <shardwright/registry.hpp>

#include "plan/planner.hpp"

namespace shardwright {

/// The names of the whole model's inputs. Throws if nothing says how to run it.
std::vector<std::string> input_names(const PlannedModel& model);

Program trace(const PlannedModel& model, const Registry& registry, const TraceOptions& options);

}  // namespace shardwright
