// The header of one rank's file in the native format.
#pragma once

#include <string_view>
#include <unordered_map>

#include "checkpoint/safetensors.hpp"

namespace shardwright {

/// Whether torch can place it.
bool is_box(const Piece& piece);

/// Returns the header's size, which depends neither on the job nor on the checksums.
std::int64_t write_rank_header(std::uint64_t job, std::int64_t rank, const safetensors::Slots& slots,
                               safetensors::HeaderText& header);

/// Reads the headers of the ranks that a manifest lists.
class RankReader {
 public:
  struct Shard {
    /// Its number in the plan.
    std::size_t tensor;
    CopyOnWrite<Region> region;
    std::int64_t offset_bytes;
    std::uint64_t checksum;
  };

  struct Rank {
    std::vector<Shard> shards;
    std::int64_t file_bytes = 0;
  };

  /// The plan must outlive it.
  RankReader(const Plan& plan, std::uint64_t job);

  /// Throws if the file is damaged, or is not that rank's. Any thread may call this.
  Rank read(const Location& path, std::int64_t rank, const AwaitTurn& await_turn) const;

 private:
  class Scan;

  Rank parse(const Location& path, std::int64_t rank) const;

  const Plan& plan_;
  std::uint64_t job_;
  std::unordered_map<std::string_view, std::size_t> numbers_;
  /// For each tensor, the number of its group of like ones.
  std::vector<std::size_t> groups_;
};

}  // namespace shardwright
