// Changes to tensors' names that leave their contents alone. The training state follows its parameters.
#pragma once

#include <functional>

#include "checkpoint/training_state.hpp"

namespace shardwright {

/// What PEFT puts before the names of the model that it wraps.
inline constexpr std::string_view adapter_prefix = "base_model.";

/// The names that the model's library gives its tensors, starting with the embedding's. Empty if they are not known.
using ExpectedNames = std::function<std::vector<std::string>()>;

/// Removes what trainers' wrappers put into names, unless two names would then meet. A model may have a module of such
/// a name itself, so where that is in doubt the name stays.
void strip_wrappers(Checkpoint& checkpoint, TrainingState& state, const ExpectedNames& expected);

/// For a model that was saved as part of a larger module, such as one that adds a value head: removes the path that
/// leads to it. Returns whether there was one. The expected names may leave off one of `bodies`, which stays.
bool strip_outer_model(Checkpoint& checkpoint, TrainingState& state, const ExpectedNames& expected,
                       const std::vector<std::string>& bodies);

/// Applies a job's [[rename]] entries in turn. One that matches nothing is an error if `is_required`.
void rename_tensors(Checkpoint& checkpoint, TrainingState& state, const Data& entries, bool is_required);

}  // namespace shardwright
