// A checkpoint's files, as its sources read them: from the bytes that were fetched ahead, or else from the storage.
#pragma once

#include <span>

#include "transfer/file_pool.hpp"

namespace shardwright {

/// Thread-safe.
class SourceFiles {
 public:
  explicit SourceFiles(const Checkpoint& checkpoint) : pool_(checkpoint, open_file), count_(checkpoint.files.size()) {}

  std::size_t size() const { return count_; }
  const Location& path(std::size_t file) const { return pool_.path(file); }
  std::shared_ptr<const ReadableFile> open(std::size_t file) const { return pool_.open(file); }

  void read_ranges(std::size_t file, std::span<const ByteRange> ranges) const;
  void read(std::size_t file, std::int64_t offset, std::span<std::byte> out) const;

 private:
  FilePool<ReadableFile> pool_;
  std::size_t count_;
};

}  // namespace shardwright
