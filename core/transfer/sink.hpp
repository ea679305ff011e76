// Where the threads put an output's bytes. Small writes that follow each other in a file are joined into one.
#pragma once

#include <atomic>
#include <map>
#include <span>

#include "transfer/file_pool.hpp"

namespace shardwright {

class Sink {
 public:
  /// With `sync`, the disk is kept busy from the start.
  Sink(const Checkpoint& output, bool sync, std::size_t threads);

  void write(std::size_t thread, std::size_t file, std::int64_t offset, std::span<const std::byte> bytes);
  /// Writes what is still held back. Call it once the threads are done.
  void finish();

 private:
  struct Stretch {
    std::int64_t offset = 0;
    std::vector<std::byte> bytes;
  };
  /// What one thread holds back, by file.
  struct Backlog {
    std::map<std::size_t, Stretch> stretches;
    std::size_t reserved_bytes = 0;
  };

  void write_now(std::size_t file, std::int64_t offset, std::span<const std::byte> bytes);
  void clear(Backlog& backlog);

  bool sync_;
  FilePool<WritableFile> files_;
  std::vector<std::atomic<std::int64_t>> unsynced_bytes_;
  std::vector<Backlog> backlogs_;
};

}  // namespace shardwright
