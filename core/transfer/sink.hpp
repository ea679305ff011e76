// Where the threads put an output's bytes, unless its storage has a way of its own.
// Small writes that follow each other in a file are joined into one.
#pragma once

#include <atomic>
#include <map>
#include <span>

#include "storage/journal.hpp"
#include "transfer/file_pool.hpp"

namespace shardwright {

class Sink final : public DraftWriter {
 public:
  /// For a job that syncs, the disk is kept busy from the start.
  Sink(const Checkpoint& output, const Drafted& drafted);

  void write(std::size_t thread, std::size_t file, std::int64_t offset, std::span<const std::byte> bytes) override;
  void finish() override;
  void record(std::string_view lines) override { journal_.record(lines); }
  std::string recorded() const override { return journal_.recorded(); }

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
  JournalFolder journal_;
};

}  // namespace shardwright
