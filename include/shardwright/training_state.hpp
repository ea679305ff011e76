// What a trainer saves beside the model's weights: moments, master weights, counters, the scheduler.
#pragma once

#include <optional>
#include <shardwright/state_dict.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct TrainingState {
  struct SHARDWRIGHT_API Item {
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
  /// A native checkpoint gave `model_path`, and has entries for all that is not the model. Nothing need be guessed.
  bool is_recorded = false;
};

/// Whether Shardwright wrote it. Its trainer's wrappers were removed then, so any that is left is the model's own.
SHARDWRIGHT_API bool is_hosts_output(const Checkpoint& checkpoint);

/// "optimizer.state.0"
SHARDWRIGHT_API std::string dotted(const Data::List& path);

/// Gives each item the longest of the model's names that is part of its own.
SHARDWRIGHT_API void find_owners(const Checkpoint& checkpoint, TrainingState& state);

/// The entry of the item `key`, for another parameter.
SHARDWRIGHT_API StateEntry moved_entry(StateEntry entry, const StateKey& key, const std::string& parameter);

}  // namespace shardwright
