// Sharing a list of work between threads.
#pragma once

#include <cstddef>
#include <functional>

namespace shardwright {

/// The cores that this process may use.
std::size_t available_cores();

/// As many of `wanted` threads as leave most of a limited address space (`ulimit -v`) to the work itself. At least one.
std::size_t affordable_threads(std::size_t wanted);

/// Calls `work(item, thread)` for each item below `items`, on up to `threads` threads, the caller's among them.
/// Each thread works through its own stretch of the list in order, and takes half of another's when done.
/// So reads stay sequential, and threads seldom meet in one file. The first exception stops all and is rethrown.
void parallel_for(std::size_t items, std::size_t threads, const std::function<void(std::size_t, std::size_t)>& work);

}  // namespace shardwright
