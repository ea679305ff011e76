// For formats that are made of safetensors files.
#pragma once

#include <shardwright/format.hpp>

namespace shardwright {

/// One file's checked header: a whole piece for each tensor, and its `__metadata__`.
SHARDWRIGHT_API Checkpoint read_safetensors(const std::filesystem::path& path);

/// Sets the offsets of the pieces, which know their files, and the files' sizes. Each file has a `metadata` table.
SHARDWRIGHT_API void arrange_safetensors(Checkpoint& output, const std::vector<Data>& metadata);

/// Emits the headers of what was arranged with the same `metadata`.
SHARDWRIGHT_API void describe_safetensors(const Checkpoint& output, const std::vector<Data>& metadata,
                                          const Format::Emit& emit);

}  // namespace shardwright
