// From a path to a checkpoint: which format reads it, and which step of a training folder is meant.
#pragma once

#include <shardwright/format.hpp>
#include <shardwright/registry.hpp>

#include "checkpoint/side_files.hpp"

namespace shardwright {

struct Discovered {
  std::string format;
  /// With its side files.
  Checkpoint checkpoint;
  /// Says which step was taken, and which of its parts are missing; may be empty.
  std::string note;
};

Discovered discover(const Registry& registry, const std::filesystem::path& path, const FileChoices& choices);

/// Only the side files of a model that serves as a base, each with its source. Its weights are never opened, so a
/// config and a tokenizer alone will do. A lone JSON file is taken for the config.
Checkpoint discover_base(const std::filesystem::path& path, const FileChoices& choices);

}  // namespace shardwright
