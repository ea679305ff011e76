// From a path to a checkpoint: which format reads it, and which step of a training folder is meant.
#pragma once

#include <shardwright/finder.hpp>
#include <shardwright/format.hpp>
#include <shardwright/registry.hpp>

namespace shardwright::huggingface {

Discovered discover(const Registry& registry, const Location& path, const FileChoices& choices);

Checkpoint discover_base(const Location& path, const FileChoices& choices);

}  // namespace shardwright::huggingface
