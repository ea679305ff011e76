// Which part of a trainer's nested state is the model, by the keys that trainers use.
#pragma once

#include <shardwright/training_state.hpp>

namespace shardwright::huggingface {

/// Moves all that is not the model out of a checkpoint. `chosen` is the dotted path of the model's state, or null
/// for the usual one. If the checkpoint lacks it, that is an error only if `is_required`.
void take_training_state(Checkpoint& checkpoint, TrainingState& state, const Data& chosen, bool is_required);

}  // namespace shardwright::huggingface
