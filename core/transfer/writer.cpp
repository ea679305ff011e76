#include "transfer/writer.hpp"

#include <algorithm>
#include <atomic>
#include <map>
#include <set>

#include "base/buffer.hpp"
#include "transfer/bands.hpp"
#include "transfer/checksum.hpp"
#include "transfer/file_pool.hpp"
#include "transfer/runs.hpp"

namespace shardwright {
namespace {

// Large writes cost the file system less, which outweighs falling out of the L2 cache.
constexpr std::int64_t least_write_bytes = 256 << 10;
constexpr std::int64_t least_band_bytes = 2 << 20;
constexpr std::int64_t max_band_bytes = 4 << 20;
constexpr std::int64_t sync_every_bytes = 8 << 20;

/// The pieces that hold one region. It is gathered and checksummed once for all of them.
struct Shard {
  std::vector<Piece*> pieces;
  std::unique_ptr<Checksum> checksum;

  const Region& region() const { return pieces.front()->region; }
};

std::vector<Shard> shards_of(StoredTensor& tensor, const std::function<bool(const Piece&)>& is_needed) {
  std::map<Region, std::vector<Piece*>> by_region;
  for (Piece& piece : tensor.pieces) {
    if (is_needed(piece)) by_region[piece.region].push_back(&piece);
  }
  std::vector<Shard> shards;
  shards.reserve(by_region.size());
  for (auto& [region, pieces] : by_region) {
    const bool summed = std::ranges::any_of(pieces, [](const Piece* piece) { return piece->checksum.has_value(); });
    shards.push_back(
        {std::move(pieces), summed ? std::make_unique<Checksum>(bytes_of(tensor.dtype, count(region))) : nullptr});
  }
  return shards;
}

/// Every piece of a column cut takes a sliver of each band, so many such pieces call for a larger one.
std::int64_t band_bytes_for(const StoredTensor& tensor) {
  std::set<Ranges> columns;
  if (tensor.shape.size() > 1) {
    for (const Piece& piece : tensor.pieces) columns.insert(piece.region.back());
  }
  return std::clamp(std::ssize(columns) * least_write_bytes, least_band_bytes, max_band_bytes);
}

class Sink {
 public:
  Sink(const Checkpoint& output, const WriteOptions& options)
      : options_(options), files_(output, File::Mode::write), unsynced_bytes_(output.files.size()) {}

  void write(const Piece& piece, std::int64_t offset, std::span<const std::byte> bytes) {
    if (!options_.wanted[piece.file]) return;
    const auto file = files_.open(piece.file);
    file->write(piece.offset_bytes + offset, bytes);
    unsynced_bytes_[piece.file] += std::ssize(bytes);
    if (options_.sync && unsynced_bytes_[piece.file] >= sync_every_bytes) {
      unsynced_bytes_[piece.file] = 0;
      file->start_sync();
    }
  }

 private:
  const WriteOptions& options_;
  FilePool files_;
  std::vector<std::atomic<std::int64_t>> unsynced_bytes_;
};

}  // namespace

void write_tensors(Checkpoint& output, const std::vector<std::shared_ptr<const Source>>& sources,
                   const WriteOptions& options, Work& work) {
  std::vector<Bands> bands;
  std::vector<std::vector<Shard>> shards;
  for (StoredTensor& tensor : output.tensors) {
    const bool is_ours = sources[bands.size()] != nullptr;
    shards.push_back(
        shards_of(tensor, [&](const Piece& piece) { return is_ours && (!output.tag || options.wanted[piece.file]); }));
    bands.emplace_back(shards.back().empty() ? Shape{0} : tensor.shape, tensor.dtype, band_bytes_for(tensor));
  }
  Sink sink(output, options);
  struct Scratch {
    Buffer band;
    Buffer gathered;
  };
  std::vector<Scratch> scratch(work.threads());

  for_each_band(bands, "writing", work, [&](std::size_t t, const Region& band, std::size_t thread) {
    const DType dtype = output.tensors[t].dtype;
    const std::span<std::byte> values = scratch[thread].band.take(bytes_of(dtype, count(band)));
    sources[t]->read(band, values);
    for (const Shard& shard : shards[t]) {
      if (!may_meet(shard.region(), band)) continue;
      const Region what = intersect(shard.region(), band);
      if (count(what) == 0) continue;
      const Runs runs(what, band, what);
      std::span<std::byte> bytes = elements_of(values, dtype, runs.from_span());
      if (!runs.is_single()) {
        const std::span<std::byte> gathered = scratch[thread].gathered.take(bytes_of(dtype, count(what)));
        runs.copy(dtype, bytes, gathered);
        bytes = gathered;
      }
      const std::int64_t offset = bytes_of(dtype, Runs(what, what, shard.region()).to_span().begin);
      if (shard.checksum) shard.checksum->add(offset, bytes);
      for (const Piece* piece : shard.pieces) sink.write(*piece, offset, bytes);
    }
  });

  for (const auto& of_tensor : shards) {
    for (const Shard& shard : of_tensor) {
      if (!shard.checksum) continue;
      for (Piece* piece : shard.pieces) piece->checksum = shard.checksum->value();
    }
  }
}

}  // namespace shardwright
