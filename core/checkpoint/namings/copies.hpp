// Tensors that a model's folder stores twice, and a trainer once ([[copy]] in docs/namings.md).
#pragma once

#include <shardwright/state_dict.hpp>

#include "checkpoint/namings/naming.hpp"

namespace shardwright {

/// For reading. Adds the copies to the logical tensors, and returns the original of each.
std::map<std::string, std::string> add_copies(const Convention& convention, Checkpoint& checkpoint);

/// For writing. A copy that differs from its original is an objection.
void leave_out_copies(const Convention& convention, StateDict& logical, Work& work);

}  // namespace shardwright
