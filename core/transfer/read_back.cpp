#include "transfer/read_back.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/buffer.hpp"
#include "transfer/checksum.hpp"
#include "transfer/read_plan.hpp"
#include "transfer/streaming.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t read_back_band_bytes = 1 << 20;

/// Only the files that the pieces lie in, since a job for some ranks has not made the others. Renumbers the pieces'.
Checkpoint files_of(const Checkpoint& output, std::vector<DraftedPiece>& sorted) {
  Checkpoint draft;
  draft.folder = output.folder;
  for (DraftedPiece& piece : sorted) {
    const std::string& name = output.files[piece.file].name;
    if (draft.files.empty() || draft.files.back().name != name) draft.files.push_back({name});
    piece.file = draft.files.size() - 1;
  }
  return draft;
}

/// The pieces, laid end to end, are streamed as one tensor of bytes.
class ReadBack {
 public:
  ReadBack(const Checkpoint& draft, const std::vector<DraftedPiece>& pieces, Work& work)
      : pieces_(pieces), files_(draft), work_(work), buffers_(work.threads()) {
    for (const DraftedPiece& piece : pieces) starts_.push_back(starts_.back() + piece.extent.bytes.size());
  }

  std::vector<std::size_t> run(bool is_gathered) && {
    const auto expect = [&](std::size_t /*tensor*/, const Region& band, ReadPlan& plan) {
      const FetchedFiles* fetching = plan.fetching_of(files_);
      for_each_part(band, [&](const DraftedPiece& piece, Range bytes) {
        if (fetching != nullptr && fetching->is_fetched[piece.file]) plan.add(files_, piece.file, bytes);
      });
    };
    const auto visit = [&](std::size_t /*tensor*/, const Region& band, std::size_t thread) {
      for_each_part(band, [&](const DraftedPiece& piece, Range bytes) { verify(piece, bytes, buffers_[thread]); });
    };
    for_each_band({Bands({starts_.back()}, DType::u8, read_back_band_bytes)}, {"resuming", expect, visit, is_gathered},
                  work_);
    return std::move(damaged_);
  }

 private:
  /// Gives each piece in the band, and which bytes of its file are.
  template <class Use>
  void for_each_part(const Region& band, const Use& use) const {
    const Range all = band.front().front();
    for (auto p = std::ranges::upper_bound(starts_, all.begin) - starts_.begin() - 1; starts_[p] < all.end; ++p) {
      const std::int64_t shift = pieces_[p].extent.bytes.begin - starts_[p];
      use(pieces_[p], Range{std::max(all.begin, starts_[p]) + shift, std::min(all.end, starts_[p + 1]) + shift});
    }
  }

  void verify(const DraftedPiece& piece, Range bytes, Buffer& buffer) {
    const Extent& extent = piece.extent;
    const std::span<std::byte> found = buffer.take(bytes.size());
    files_.read(piece.file, bytes.begin, found);
    std::unique_lock lock(mutex_);
    Checksum& checksum = begun_.try_emplace(&piece, extent.bytes.size(), extent.kind).first->second.checksum;
    lock.unlock();
    checksum.add(bytes.begin - extent.bytes.begin, found);
    lock.lock();
    const std::int64_t missing_bytes = begun_.at(&piece).missing_bytes -= bytes.size();
    if (missing_bytes > 0) return;
    if (checksum.value() != extent.checksum) damaged_.push_back(piece.tensor);
    begun_.erase(&piece);
  }

  struct Begun {
    Begun(std::int64_t size_bytes, ChecksumKind kind) : checksum(size_bytes, kind), missing_bytes(size_bytes) {}

    Checksum checksum;
    std::int64_t missing_bytes;
  };

  const std::vector<DraftedPiece>& pieces_;
  SourceFiles files_;
  Work& work_;
  std::vector<Buffer> buffers_;
  std::vector<std::int64_t> starts_{0};
  std::mutex mutex_;
  std::map<const DraftedPiece*, Begun> begun_;
  std::vector<std::size_t> damaged_;
};

}  // namespace

std::vector<std::size_t> read_back(const Checkpoint& output, std::vector<DraftedPiece> pieces, bool is_gathered,
                                   Work& work) {
  std::erase_if(pieces, [](const DraftedPiece& piece) { return piece.extent.bytes.size() == 0; });
  if (pieces.empty()) return {};
  std::ranges::sort(pieces, {}, [](const DraftedPiece& piece) { return std::pair(piece.file, piece.extent.bytes); });
  const Checkpoint draft = files_of(output, pieces);
  return ReadBack(draft, pieces, work).run(is_gathered);
}

}  // namespace shardwright
