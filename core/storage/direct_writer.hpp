// Writing a local draft around the page cache, with many requests in flight.
#pragma once

#include <memory>
#include <shardwright/storage.hpp>

namespace shardwright {

/// Null if the system or the draft's file system has no means for it.
std::unique_ptr<DraftWriter> make_direct_writer(const Drafted& drafted);

}  // namespace shardwright
