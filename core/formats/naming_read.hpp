// From the tensors that a trainer stored to those of a Hugging Face folder. Only pieces are rewritten.
#pragma once

#include "formats/naming.hpp"
#include "formats/training_state.hpp"

namespace shardwright {

/// Gives the pieces of a checkpoint with unplaced ranks their regions, and its tensors their whole shapes.
void place_ranks(const Convention& convention, Checkpoint& checkpoint);

/// Throws, naming each stored argument whose mathematics a config cannot express.
Data derive_config(const Convention& convention);

/// Replaces each stored tensor with the logical ones in it. Returns notes.
std::vector<std::string> apply_views(const Convention& convention, Checkpoint& checkpoint, TrainingState& state);

}  // namespace shardwright
