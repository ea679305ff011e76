// For formats that are made of safetensors files.
#pragma once

#include <shardwright/files.hpp>
#include <shardwright/format.hpp>

namespace shardwright {

inline constexpr std::int64_t max_metadata_keys = 10'000;

/// One file's checked header: a whole piece for each tensor, and its `__metadata__`.
SHARDWRIGHT_API Checkpoint read_safetensors(const Location& path);
/// The same, within side_by_side(). A large header waits for its turn.
SHARDWRIGHT_API Checkpoint read_safetensors(const Location& path, const AwaitTurn& await_turn);

/// Sets the offsets of the pieces, which know their files, and the files' sizes. Each file has a `metadata` table.
SHARDWRIGHT_API void arrange_safetensors(Checkpoint& output, const std::vector<Data>& metadata);

/// Emits the headers of what was arranged with the same `metadata`.
SHARDWRIGHT_API void describe_safetensors(const Checkpoint& output, const std::vector<Data>& metadata,
                                          const Format::Emit& emit);

}  // namespace shardwright
