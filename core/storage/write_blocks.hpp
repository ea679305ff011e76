// A fixed amount of memory in which writes at any offsets become whole, aligned blocks, and those become long runs.
#pragma once

#include <cstdint>
#include <map>
#include <shardwright/region.hpp>
#include <span>
#include <vector>

#include "base/io_buffer.hpp"

namespace shardwright {

/// It does no I/O and takes no lock.
class WriteBlocks {
 public:
  /// A file, and an offset in it.
  using Place = std::pair<std::size_t, std::int64_t>;

  /// Bytes that follow each other in a file.
  struct Run {
    Place place{};
    std::int64_t size_bytes = 0;
    /// Each lies in one block.
    std::vector<std::span<std::byte>> parts{};
  };

  WriteBlocks(std::int64_t block_bytes, std::int64_t blocks);

  std::int64_t block_bytes() const { return block_bytes_; }
  /// The share of the blocks that are begun but not full, and that are full but not taken.
  double begun_share() const { return static_cast<double>(begun_.size()) / blocks_; }
  double full_share() const { return static_cast<double>(full_blocks_) / blocks_; }

  /// Memory for the bytes from `place` to the end of its block. Empty if no block is free.
  std::span<std::byte> claim(Place place);
  /// Says that the claim now holds `size_bytes`. Returns a run that has thereby reached `enough_bytes`, or an empty
  /// one.
  Run commit(Place place, std::int64_t size_bytes, std::int64_t enough_bytes);

  /// The longest run of full blocks. Empty unless it has `least_bytes`.
  Run take_longest(std::int64_t least_bytes);
  /// All that the begun blocks hold, but for those that are claimed, in order. Their blocks are free at once, so the
  /// bytes last until the next claim.
  std::vector<Run> take_begun();
  /// Frees the blocks of a run of full ones.
  void release(const Run& run);

 private:
  struct Begun {
    std::byte* memory = nullptr;
    /// Counted from the block's start.
    Ranges filled{};
    int claims = 0;
  };
  using Runs = std::map<Place, Run>;

  Place block_of(Place place) const { return {place.first, place.second - place.second % block_bytes_}; }
  Runs::iterator add_full(Place place, std::byte* memory, std::int64_t enough_bytes);
  Run take(Runs::iterator run);

  std::int64_t block_bytes_;
  double blocks_;
  IoBuffer memory_;
  std::vector<std::byte*> free_;
  std::map<Place, Begun> begun_;
  Runs full_;
  std::size_t full_blocks_ = 0;
};

}  // namespace shardwright
