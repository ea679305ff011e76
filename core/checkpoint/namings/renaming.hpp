// A job's own changes to tensors' names. The training state follows its parameters.
#pragma once

#include <shardwright/training_state.hpp>

namespace shardwright {

/// Applies a job's [[rename]] entries in turn. One that matches nothing is an error if `is_required`.
void rename_tensors(Checkpoint& checkpoint, TrainingState& state, const Data& entries, bool is_required);

}  // namespace shardwright
