// From a path to a checkpoint: which format reads it, and which step of a training folder is meant.
#pragma once

#include <shardwright/format.hpp>
#include <shardwright/registry.hpp>

namespace shardwright {

struct Discovered {
  std::string format;
  /// With its side files.
  Checkpoint checkpoint;
  /// Says which step was taken; empty if the path itself is the checkpoint.
  std::string note;
};

Discovered discover(const Registry& registry, const std::filesystem::path& path);

}  // namespace shardwright
