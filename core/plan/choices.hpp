// What a choice comes to for one dim, and what to say of a rule that comes to nothing.
#pragma once

#include <shardwright/planner.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// The grain of a dim of `tensor`, as a choice's `stride` and `unit` change it.
Grain grain_for(const Dim& dim, const Choice& choice, const std::string& tensor);

/// Holds a choice that was made in code, for the module at `path`, to what a job file's must satisfy.
void require_sound(const Choice& choice, const std::string& path, const std::string& where);

/// Throws for an axis that the mesh cannot have, or that has another job than cutting.
void require_cutting_axes(const std::vector<std::string>& axes, const Mesh& mesh, const std::string& where);

/// Throws for a rule that fits no module in the tree, with the nearest path that would.
[[noreturn]] void refuse_idle_rule(const Rule& rule, const Module& root);

}  // namespace shardwright
