// Checksums that can be fed in any order, and so depend neither on the thread count nor on the layout that the bytes
// are read for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <shardwright/format.hpp>
#include <span>
#include <vector>

#include "storage/hash.hpp"

namespace shardwright {

/// Thread-safe.
class Checksum {
 public:
  explicit Checksum(std::int64_t size_bytes, ChecksumKind kind = ChecksumKind::native)
      : size_(size_bytes), kind_(kind) {}

  /// Takes the bytes at `offset`. Those that it has seen before are passed over.
  void add(std::int64_t offset, std::span<const std::byte> bytes);
  /// The byte ranges not seen yet.
  Ranges missing() const;
  bool is_complete() const;
  std::uint64_t value() const;

 private:
  struct Fragments {
    std::vector<std::byte> block;
    std::int64_t filled = 0;
  };

  void add_new(std::int64_t offset, std::span<const std::byte> bytes);
  void add_blocks(std::int64_t offset, std::span<const std::byte> bytes);
  Ranges unseen(Range within) const;

  std::int64_t size_;
  ChecksumKind kind_;
  mutable std::mutex mutex_;
  Ranges seen_;
  std::map<std::int64_t, Fragments> unfinished_;
  std::uint64_t sum_ = 0;
};

std::uint64_t checksum_of(std::span<const std::byte> bytes, ChecksumKind kind = ChecksumKind::native);
/// How much of a file to read at a time: what stays in the L2 cache until it is hashed, or is worth a round trip.
std::int64_t step_bytes_for(const Location& file);
/// Reads a file, giving each stretch and its offset to `use`. Returns its checksum.
std::uint64_t stream_file(const Location& path,
                          const std::function<void(std::int64_t, std::span<const std::byte>)>& use);

}  // namespace shardwright
