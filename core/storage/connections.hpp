// A job connects once to each place that it names, and never takes a failing storage for an absent or foreign file.
#pragma once

#include <functional>
#include <shardwright/storage.hpp>

namespace shardwright {

/// Many callers catch errors, to pass over a file that they cannot parse. If a storage that `job` connects to fails,
/// this throws that failure, whatever `job` made of it, and until then the storages answer nothing else. A volume
/// that outlives the call just passes its failures on.
void with_connections(const std::function<void()>& job);

/// Within with_connections(), one place is one volume, and so one listing and one revision.
std::shared_ptr<const Volume> connection_to(const Storage& storage, const std::filesystem::path& path);

/// Throws if a storage of this thread's job has failed. Comes before anything is published.
void require_no_storage_failure();

}  // namespace shardwright
