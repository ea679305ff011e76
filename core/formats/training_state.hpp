// What a trainer saves beside the model's weights: moments, master weights, counters, the scheduler.
#pragma once

#include <functional>
#include <set>
#include <shardwright/format.hpp>

namespace shardwright {

struct TrainingState {
  struct Item {
    StoredTensor tensor;
    StateEntry entry;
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
/// "model, optimizer and lr_scheduler"
std::string top_keys(const TrainingState& state);

/// An item's name around its parameter's: "optimizer.state." + "norm.weight" + ".exp_avg".
struct Affixed {
  std::string before;
  std::string parameter;
  std::string after;

  std::string with(const std::string& other_parameter) const { return before + other_parameter + after; }
  /// The item's entry, for another parameter.
  StateEntry moved(StateEntry entry, const std::string& other_parameter) const;
};

/// The longest of the model's names that is part of `name`.
std::optional<Affixed> parameter_in(const std::string& name,
                                    const std::function<bool(const std::string&)>& is_parameter);

}  // namespace shardwright
