// Reading local files around the page cache, with many requests in flight.
#pragma once

#include <memory>
#include <shardwright/storage.hpp>

namespace shardwright {

/// For files of the local volume. It serves none if the system has no means for it.
std::unique_ptr<ReadQueue> make_direct_reads();

}  // namespace shardwright
