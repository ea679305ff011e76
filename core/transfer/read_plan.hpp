// The bytes that a few bands will read. Sources name them, near ones are joined, and all are fetched before the bands
// are due. A source that names nothing, or not all, is only slower: it reads the rest when it needs it.
#pragma once

#include <map>
#include <memory>
#include <shardwright/source.hpp>
#include <shardwright/storage.hpp>
#include <vector>

#include "base/io_buffer.hpp"
#include "transfer/source_files.hpp"

namespace shardwright {

/// A checkpoint whose storage gains from reading ahead.
struct FetchedFiles {
  ReadLimits limits;
  /// For each file, whether it does. One in the page cache does not.
  std::vector<bool> is_fetched;
};
using Fetching = std::map<const SourceFiles*, FetchedFiles>;
/// One thread's, for each of those.
using ReadQueues = std::map<const SourceFiles*, std::unique_ptr<ReadQueue>>;

class ReadPlan {
 public:
  /// One that only finds out which checkpoints the sources read.
  ReadPlan() = default;
  explicit ReadPlan(const Fetching& fetching) : fetching_(&fetching) {}
  /// An empty one for the same checkpoints.
  ReadPlan another() const { return ReadPlan(*fetching_); }

  /// Null if nothing of these files is to be named.
  const FetchedFiles* fetching_of(const SourceFiles& files);
  void add(const SourceFiles& files, std::size_t file, Range bytes);
  const std::vector<const SourceFiles*>& surveyed() const { return surveyed_; }

  /// Before join(), bytes that were named twice count twice.
  std::int64_t size_bytes() const { return size_bytes_; }
  void join();
  /// Whether it has all that `other` names. It must have been joined.
  bool covers(const ReadPlan& other) const;

  /// Starts fetching into `buffer`, which must outlive the queues' work.
  void start(const ReadQueues& queues, IoBuffer& buffer);
  /// Plans wait in the order in which they started.
  void wait(const ReadQueues& queues) const;
  /// Returns false unless it has all the bytes.
  bool fill(const SourceFiles& files, std::size_t file, const ByteRange& range) const;

  /// While one lives, this thread's reads are served by the plan.
  class Use {
   public:
    explicit Use(const ReadPlan& plan);
    ~Use();
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    const ReadPlan* outer_;
  };
  static const ReadPlan* in_use();

 private:
  struct Block {
    const SourceFiles* files;
    std::size_t file;
    Range bytes;
    std::byte* memory = nullptr;
    std::int64_t requests = 0;

    auto place() const { return std::tuple(files, file, bytes.begin); }
  };

  const Block* holder(const SourceFiles* files, std::size_t file, Range bytes) const;

  const Fetching* fetching_ = nullptr;
  std::vector<const SourceFiles*> surveyed_;
  std::vector<Block> blocks_;
  std::int64_t size_bytes_ = 0;
};

}  // namespace shardwright
