// The names under which transformers, diffusers, PEFT and their kin look for a folder's weights.
#pragma once

#include <shardwright/format.hpp>

#include "weight_names.hpp"

namespace shardwright::huggingface {

/// The save that a loader would take of these files; nothing if none has a name that a library looks for.
std::optional<WeightsName> preferred_among(const std::vector<Location>& files);

/// Whether a loader takes this file before an output's numbered ones.
bool is_loaded_first(std::string_view name);

/// A folder's safetensors that are the model: one index, or the files themselves. Some of those may be missing.
std::vector<std::string> model_files_in(const Location& folder);

/// A side file as JSON; null if it is absent or unreadable.
Data side_config(const Checkpoint& checkpoint, std::string_view name);

/// The subfolder that the checkpoint's own weights belong in, with a closing slash; empty for the folder itself.
std::string component_to_fill(const Checkpoint& checkpoint);

/// How an output's files of weights are named.
struct LibraryFiles {
  /// What comes before `.safetensors`, with any subfolder.
  std::string stem;
  /// The library reads no index.
  bool is_one_file = false;
  /// The library reads only an index.
  bool is_indexed = false;

  std::string file(std::size_t number, std::size_t files) const;
  std::string index() const { return stem + ".safetensors.index.json"; }
};

/// Told by the tensors' names and the side files, which every format carries, so it holds after any round trip.
LibraryFiles library_files_for(const Plan& plan, const Checkpoint& output);

}  // namespace shardwright::huggingface
