// Changes to tensors' names that leave their contents alone. The training state follows its parameters.
#pragma once

#include "formats/training_state.hpp"

namespace shardwright {

/// Removes what trainers' wrappers put into names, unless two names would then meet. Returns a note, or nothing.
std::string strip_wrappers(Checkpoint& checkpoint, TrainingState& state);

/// Applies a job's [[rename]] entries in turn. One that matches nothing is an error if `is_required`.
void rename_tensors(Checkpoint& checkpoint, TrainingState& state, const Data& entries, bool is_required);

}  // namespace shardwright
