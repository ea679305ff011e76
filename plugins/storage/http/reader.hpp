// Files that are read by ranged GETs, each pinned to one version.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <shardwright/storage.hpp>
#include <string>

#include "client.hpp"

namespace shardwright::http {

/// Its functions are called from any thread, and may outlive the call that made them, so they own what they use.
struct RemoteFile {
  /// As a user would type it.
  std::string name{};
  std::int64_t size_bytes = 0;
  /// What every reply must have, with or without quotes. If it is empty, the first reply's counts.
  std::string etag{};
  /// A GET of the whole file, with If-Match if the service takes it. A 412 or a 416 means that the file has changed.
  std::function<Request()> request{};
  /// As in Call. May be empty.
  std::function<Repeat(const Reply&)> should_repeat{};
  /// Explains any other reply that is no success.
  std::function<Error(const Reply&)> refusal{};
  /// Others may move it. If it is gone or has changed, a read then throws filesystem_error, as for any absent file.
  bool may_vanish = false;
};

struct Access;

/// A volume has one. It keeps a few megabytes of what small reads have fetched, by each file's name and ETag. Any
/// thread may call it, and its files and queues may outlive it.
class Reader {
 public:
  explicit Reader(std::shared_ptr<const Client> client);

  /// Sends nothing.
  std::unique_ptr<ReadableFile> open(RemoteFile file) const;
  /// For Volume::read_queue. It serves the files that open() gave.
  std::unique_ptr<ReadQueue> queue() const;

 private:
  std::shared_ptr<const Access> access_;
};

/// Fetches just that range, and keeps nothing.
void read_once(std::shared_ptr<const Client> client, RemoteFile file, const ByteRange& range);

/// For Volume::parallel_reads.
inline constexpr std::size_t parallel_reads = 16;

/// Without its quotes, and without the mark of a weak one.
std::string bare_etag(std::string_view etag);

}  // namespace shardwright::http
