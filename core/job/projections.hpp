// Which of a model's matrices --quantise may pack.
#pragma once

#include <set>

#include "job/input.hpp"

namespace shardwright {

/// The weights, each [out, in], of the projections in the language model's blocks, less those that the conventions
/// leave plain. If no family describes the state, their names tell.
std::set<std::string> projections_in(const Context& context, const Input& input, const StateDict& state);

/// The modules that hold a name, the outermost first.
std::vector<std::string> paths_above(const std::string& name);

}  // namespace shardwright
