// A checkpoint that the processes of a run write together, each from its own memory.
#pragma once

#include <functional>
#include <shardwright/runtime.hpp>

#include "api/cpp/standing_job.hpp"

namespace shardwright {

/// Fills `out` from this process's shard of the tensor of that number. Several threads call it at once.
using ShardReader = std::function<void(std::size_t tensor, std::int64_t offset_bytes, std::span<std::byte> out)>;

/// Writes a native checkpoint to the job's output. It returns once that is whole, or throws, on all processes alike.
///
/// `request` has a `name` for messages; the plan's `mesh`, `family`, `cells` and `ties`; this process's `rank` in that
/// mesh, or null if another writes the same; `files`, as texts by name; and `origins`, models that supply other files.
/// Each of its `tensors` has a `name`, `dtype`, `shape`, `spec`, `stages` and `member`; the `ranges` that this process
/// holds, if any; and a `path` if it is training state.
void save_live(const Host& host, const Job& job, const Data& request, std::unique_ptr<World> world,
               const ShardReader& read);

}  // namespace shardwright
