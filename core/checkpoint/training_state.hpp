// A format that cannot nest keeps the entries of a training state in its metadata.
#pragma once

#include <shardwright/training_state.hpp>

namespace shardwright {

void record_entries(Checkpoint& output);

/// Gives a checkpoint the entries that were recorded, if any were. The state has no items yet.
TrainingState restore_entries(Checkpoint& checkpoint);

}  // namespace shardwright
