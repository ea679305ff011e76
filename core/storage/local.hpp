// This machine's files as a storage. A location with no scheme is in it.
#pragma once

#include <shardwright/registry.hpp>
#include <shardwright/storage.hpp>
#include <string>

namespace shardwright {

/// It has no state, so one serves every job.
const Volume& local_volume();

void register_local_storage(Registry& registry);

/// Throws if `text` has a scheme that no storage serves, or one that can only be read.
void require_writable_scheme(const Registry& registry, const std::string& text);

}  // namespace shardwright
