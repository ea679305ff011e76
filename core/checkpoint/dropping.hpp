// Leaving things out on request, and refusing to do so unasked.
#pragma once

#include <shardwright/registry.hpp>
#include <shardwright/state_dict.hpp>

namespace shardwright {

/// Whether one of the patterns names this tensor or file, or the module or folder that it lies in.
bool is_dropped(const Registry& registry, const std::vector<std::string>& patterns, const std::string& name);

/// A parameter's training state goes with it.
void drop_tensors(StateDict& state, const std::vector<std::string>& patterns);

/// Also settles the objections that the patterns name.
void drop_files(const Registry& registry, StateDict& state, const std::vector<std::string>& patterns);

/// Throws for an objection that is left, and for a pattern that dropped nothing.
void require_settled(const Registry& registry, const Account& account, const Data& patterns);

}  // namespace shardwright
