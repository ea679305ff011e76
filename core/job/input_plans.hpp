// Plans for an Input that only some commands need.
#pragma once

#include "job/adapters.hpp"

namespace shardwright {

/// If no family has the model type, tells the user, and names the closest.
void note_unknown_type(const Context& context, const Input& input);

/// On one rank, ready to run. An adapter that is folded in is not rounded.
PlannedModel plan_uncut(const Context& context, const Input& input, const std::string& usual_family, bool with_mutators,
                        Joining joining);

}  // namespace shardwright
