// What a trainer saves beside the model's weights: moments, master weights, counters, the scheduler.
#pragma once

#include <set>
#include <shardwright/state_dict.hpp>

namespace shardwright {

struct TrainingState {
  struct Item {
    StoredTensor tensor;
    StateEntry entry;
    std::optional<StateKey> owner{};
    /// It is trained beside the model, as a projector is, and so goes wherever the model does.
    bool is_weight = false;

    /// The same item of another parameter.
    Item moved(const std::string& parameter) const;
  };

  std::vector<Item> items;
  /// Where the model's tensors lay in the nested state; empty at the top.
  Data::List model_path;
};

/// Moves all that is not the model out of a checkpoint. `chosen` is the dotted path of the model's state, or null
/// for the usual one. If the checkpoint lacks it, that is an error only if `is_required`.
TrainingState take_training_state(Checkpoint& checkpoint, const Data& chosen, bool is_required);

/// A format that cannot nest keeps the entries in its metadata, where take_training_state() finds them.
void record_entries(Checkpoint& output);

std::string dotted(const Data::List& path);

/// Gives each item the longest of the model's names that is part of its own.
void find_owners(const Checkpoint& checkpoint, TrainingState& state);

/// The entry of the item `key`, for another parameter.
StateEntry moved_entry(StateEntry entry, const StateKey& key, const std::string& parameter);

}  // namespace shardwright
