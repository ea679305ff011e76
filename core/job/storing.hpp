// From a planned model to the tensors that an output stores: with its training state, and under the format's naming.
#pragma once

#include "formats/stored_model.hpp"
#include "job/input.hpp"
#include "job/payload.hpp"

namespace shardwright {

/// The naming that an output follows; empty if it keeps the model's names. Such a naming makes its own cuts, so
/// of a plan only the mesh and the tensors count.
std::string output_naming(const Context& context, const Input& input, const std::string& format);

struct Stored {
  StoredModel model;
  /// For the format: see Checkpoint.
  std::map<std::string, StateEntry> entries;
  std::optional<Provenance> provenance;
  /// Those of the model's sources that read the input's training state.
  std::vector<std::shared_ptr<const StoredSource>> training_sources;
};

/// With `is_weights_only`, the input's training state is passed over in silence.
Payload payload_of(const Context& context, const Input& input, const PlannedModel& planned, const std::string& format,
                   bool is_weights_only);

}  // namespace shardwright
