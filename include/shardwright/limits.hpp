// The limits that more than one reader or writer enforces. docs/limits.md lists them all.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardwright {

inline constexpr std::int64_t max_nesting = 64;
inline constexpr std::int64_t max_dims = 32;
/// In one header, index or manifest.
inline constexpr std::int64_t max_tensors = 1'000'000;
/// Of a model.
inline constexpr std::int64_t max_blocks = 4096;
/// Of a checkpoint. A mesh that is only planned or estimated may have more.
inline constexpr std::int64_t max_stored_ranks = 1 << 17;
/// A safetensors header, a manifest or any other JSON file.
inline constexpr std::int64_t max_json_bytes = 100'000'000;

}  // namespace shardwright
