// From the tensors that a trainer stored to those that the model's library loads. Only pieces are rewritten.
#pragma once

#include <shardwright/training_state.hpp>

#include "checkpoint/namings/companions.hpp"
#include "checkpoint/namings/recasting.hpp"

namespace shardwright {

/// Gives the pieces of a checkpoint with unplaced ranks their regions, and its tensors their whole shapes.
void place_ranks(const Convention& convention, Checkpoint& checkpoint);

/// What is left to do once the logical tensors have sources.
struct Recovery {
  /// Each with what its writer recorded.
  std::vector<std::pair<Recast, Data>> recast;
  std::vector<Implied> implied;

  void apply(StateDict& state) const;
};

struct Viewed {
  Recovery recovery;
  /// By logical name, the multiple that the format padded its rows to; 0 if unknown.
  std::map<std::string, std::int64_t> padded;
  /// The tensors that no mapping describes, which keep their names.
  std::vector<std::string> unknown;
};

/// Replaces each stored tensor with the logical ones in it, with all their rows. A head that is stored beside the
/// table stays a tensor of its own, even if the config ties them. What is dropped goes in the checkpoint's account.
/// `given` is the record under `given_key`, if there is one.
Viewed apply_views(const Convention& convention, const Data& given, Checkpoint& checkpoint, TrainingState& state);

}  // namespace shardwright
