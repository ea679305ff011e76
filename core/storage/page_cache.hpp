// When the page cache helps a job on local files, and when the job does better to go around it.
#pragma once

#include <cstdint>

#include "base/file.hpp"

namespace shardwright {

/// For a job that moves `total_bytes`. One that syncs must wait for the disk anyway, so it gains from a smaller size
/// on. Any other keeps to the cache while its source and its output fit there, and the next job finds them in it.
bool should_bypass_cache(std::int64_t total_bytes, bool syncs);

/// Judged from a sample of its pages.
bool is_mostly_cached(const File& file);

}  // namespace shardwright
