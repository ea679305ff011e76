// The header of one rank's file in the native format.
#pragma once

#include "checkpoint/safetensors.hpp"

namespace shardwright {

/// Whether torch can place it.
bool is_box(const Piece& piece);

/// One of these serves all ranks in turn, so that its memory is used again.
class RankHeader {
 public:
  explicit RankHeader(JsonText::Keeps keeps) : entries_(keeps), boxes_(keeps), shards_(keeps) {}

  void build(std::uint64_t job, std::int64_t rank, const std::vector<safetensors::Slot>& slots);
  /// It depends neither on the job nor on the checksums.
  std::int64_t size() const;
  /// All that comes before the data. Valid until the next call.
  const std::string& sealed();

 private:
  void add(std::string_view name, const StoredTensor& tensor, const Piece& piece);

  safetensors::HeaderText entries_;
  // Metadata can only be text, so these two are JSON inside a JSON string.
  JsonText boxes_;
  JsonText shards_;
  std::string text_;
};

}  // namespace shardwright
