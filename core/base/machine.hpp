// How much memory this process's machine, or its container, has.
#pragma once

#include <cstdint>

namespace shardwright {

/// The machine's, or the least limit of the control groups that hold the process. The page cache counts against it.
std::int64_t total_memory_bytes();

}  // namespace shardwright
