// Gives a spec to every parameter that a layer declared, by the layer's mode.
#pragma once

#include <set>
#include <shardwright/planner.hpp>

#include "plan/draft.hpp"

namespace shardwright {

/// What `choices` pin wins over `modes`. Returns the mesh axes that the chosen patterns use.
std::set<std::string> apply_patterns(const Registry& registry, const Module& root, const Choices& choices,
                                     const Modes& modes, Draft& draft);

}  // namespace shardwright
