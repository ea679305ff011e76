// The modules that trainers put around a model, which show in its tensors' names. The training state follows.
#pragma once

#include <shardwright/open_model.hpp>
#include <shardwright/training_state.hpp>

namespace shardwright::huggingface {

/// Removes what trainers' wrappers put into names, unless two names would then meet. A model may have a module of such
/// a name itself, so where that is in doubt the name stays.
void strip_wrappers(const OpenModel& model, Checkpoint& checkpoint, TrainingState& state);

/// See ModelLibrary::strip_outer_model().
bool strip_outer_path(const OpenModel& model, Checkpoint& checkpoint, TrainingState& state);

}  // namespace shardwright::huggingface
