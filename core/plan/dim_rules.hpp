// The rules that cut tensors along a dim that they name, with no layer to say how.
#pragma once

#include <set>
#include <shardwright/planner.hpp>

#include "plan/draft.hpp"

namespace shardwright {

/// Replaces the specs of the tensors that such rules match, and returns those tensors.
std::set<const Parameter*> apply_dim_rules(const Module& root, const std::vector<Rule>& rules, Draft& draft);

}  // namespace shardwright
