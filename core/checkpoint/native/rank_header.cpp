#include "checkpoint/native/rank_header.hpp"

#include "checkpoint/native/manifest.hpp"
#include "transfer/checksum.hpp"

namespace shardwright {

bool is_box(const Piece& piece) {
  return std::ranges::all_of(piece.region, [](const Ranges& ranges) { return ranges.size() <= 1; });
}

void RankHeader::build(std::uint64_t job, std::int64_t rank, const std::vector<safetensors::Slot>& slots) {
  entries_.clear();
  boxes_.clear();
  shards_.clear();
  boxes_ << R"({"checksum":")" << unsealed << R"(","format":"pt","DCP_VERSION":"1.0","DCP_SHARDING_INFO":"{)";
  shards_ << R"(}","shardwright":"{\"job\":\")" << to_hex(job) << R"(\",\"rank\":)" << rank << R"(,\"shards\":{)";
  std::string once;
  std::string twice;
  for (const safetensors::Slot& slot : slots) {
    const std::string_view name = escaped(slot.tensor->name, once);
    entries_.add(name, slot);
    add(name.size() == slot.tensor->name.size() ? name : escaped(name, twice), *slot.tensor,
        slot.tensor->pieces[slot.piece]);
  }
  shards_ << R"(}}"})";
}

void RankHeader::add(std::string_view name, const StoredTensor& tensor, const Piece& piece) {
  shards_.next() << R"(\")" << name << R"(\":{\"ranges\":[)";
  for (const Ranges& ranges : piece.region) {
    shards_.next() << "[";
    for (const Range& range : ranges) shards_.next() << "[" << range.begin << "," << range.end << "]";
    shards_ << "]";
  }
  shards_ << R"(],\"checksum\":\")" << to_hex(piece.checksum.value_or(0)) << R"(\"})";
  if (!is_box(piece)) return;
  boxes_.next() << R"(\")" << name << R"(\":{\"saved_offsets\":[)";
  // An empty piece goes past the end, where it hides no other.
  for (std::size_t d = 0; d < piece.region.size(); ++d)
    boxes_.next() << (piece.region[d].empty() ? tensor.shape[d] : piece.region[d].front().begin);
  boxes_ << "]}";
}

std::int64_t RankHeader::size() const { return entries_.size(boxes_.size() + shards_.size()); }

const std::string& RankHeader::sealed() {
  entries_.write({boxes_.text(), shards_.text()}, text_);
  seal(std::span(text_).subspan(safetensors::length_bytes));
  return text_;
}

}  // namespace shardwright
