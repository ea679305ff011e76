// What small reads have fetched, so that a header or a config costs one round trip however it is read.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <shardwright/storage.hpp>
#include <string>
#include <vector>

namespace shardwright::http {

/// The oldest blocks make room for new ones. Any thread may call it.
class BlockCache {
 public:
  /// A longer read is not kept.
  static constexpr std::int64_t max_block_bytes = 4 << 20;

  /// Fills as much of the start of `range` as is here, and returns the rest.
  ByteRange fill(const std::string& file, ByteRange range) const;
  /// How much to fetch at `offset_bytes` for a read of `read_bytes`, or 0 for no more than it lacks. Only tiny reads
  /// fetch ahead, and the further the longer they have gone on in a row.
  std::int64_t ahead_bytes(const std::string& file, std::int64_t offset_bytes, std::int64_t read_bytes) const;
  void add(const std::string& file, std::int64_t offset_bytes, std::vector<std::byte> bytes, std::int64_t ahead_bytes);

 private:
  struct Block {
    std::vector<std::byte> bytes;
    std::int64_t ahead_bytes;
  };
  using Blocks = std::map<std::pair<std::string, std::int64_t>, Block>;

  /// The file's last block that starts at or before the offset, or null.
  const Blocks::value_type* block_before(const std::string& file, std::int64_t offset_bytes) const;

  mutable std::mutex mutex_;
  Blocks blocks_;
  std::deque<Blocks::iterator> by_age_;
  std::int64_t held_bytes_ = 0;
};

}  // namespace shardwright::http
