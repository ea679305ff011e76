#include "transfer/writer.hpp"

#include <algorithm>
#include <set>

#include "base/buffer.hpp"
#include "transfer/bands.hpp"
#include "transfer/checksum.hpp"
#include "transfer/runs.hpp"
#include "transfer/sink.hpp"

namespace shardwright {
namespace {

// Large writes cost the file system less, which outweighs falling out of the L2 cache.
constexpr std::int64_t least_write_bytes = 256 << 10;
constexpr std::int64_t least_band_bytes = 2 << 20;
constexpr std::int64_t max_band_bytes = 4 << 20;

/// The pieces that hold one region. It is gathered and checksummed once for all of them.
struct Shard {
  std::vector<Piece*> pieces;
  std::unique_ptr<Checksum> checksum;

  const Region& region() const { return pieces.front()->region; }
};

std::vector<Shard> shards_of(StoredTensor& tensor, const std::function<bool(const Piece&)>& is_needed) {
  std::vector<Piece*> pieces;
  for (Piece& piece : tensor.pieces) {
    if (is_needed(piece)) pieces.push_back(&piece);
  }
  std::ranges::sort(pieces, {}, &Piece::region);
  std::vector<Shard> shards;
  shards.reserve(pieces.size());
  for (Piece* piece : pieces) {
    if (shards.empty() || shards.back().region() != piece->region) shards.emplace_back();
    Shard& shard = shards.back();
    shard.pieces.push_back(piece);
    if (piece->checksum && !shard.checksum)
      shard.checksum = std::make_unique<Checksum>(bytes_of(tensor.dtype, count(piece->region)));
  }
  return shards;
}

void record_checksums(const std::vector<Shard>& shards) {
  for (const Shard& shard : shards) {
    if (!shard.checksum) continue;
    for (Piece* piece : shard.pieces) piece->checksum = shard.checksum->value();
  }
}

/// Every piece of a column cut takes a sliver of each band, so many such pieces call for a larger one.
std::int64_t band_bytes_for(const StoredTensor& tensor) {
  if (bytes_of(tensor.dtype, count(tensor.shape)) <= least_band_bytes) return least_band_bytes;
  std::set<Ranges> columns;
  if (tensor.shape.size() > 1) {
    for (const Piece& piece : tensor.pieces) columns.insert(piece.region.back());
  }
  return std::clamp(std::ssize(columns) * least_write_bytes, least_band_bytes, max_band_bytes);
}

}  // namespace

void write_tensors(Checkpoint& output, const std::vector<std::shared_ptr<const Source>>& sources,
                   const WriteOptions& options, Work& work) {
  const auto is_needed = [&](const Piece& piece) { return !output.tag || options.wanted[piece.file]; };
  std::vector<Bands> bands;
  // Of the tensors that have several bands. The others' last only as long as their one band.
  std::vector<std::vector<Shard>> lasting(output.tensors.size());
  for (std::size_t t = 0; t < output.tensors.size(); ++t) {
    StoredTensor& tensor = output.tensors[t];
    const bool is_ours = sources[t] != nullptr && std::ranges::any_of(tensor.pieces, is_needed);
    bands.emplace_back(is_ours ? tensor.shape : Shape{0}, tensor.dtype, band_bytes_for(tensor));
    if (bands.back().size() > 1) lasting[t] = shards_of(tensor, is_needed);
  }
  Sink sink(output, options.sync, work.threads());
  struct Scratch {
    Buffer band;
    Buffer gathered;
  };
  std::vector<Scratch> scratch(work.threads());

  for_each_band(bands, "writing", work, [&](std::size_t t, const Region& band, std::size_t thread) {
    const DType dtype = output.tensors[t].dtype;
    const std::span<std::byte> values = scratch[thread].band.take(bytes_of(dtype, count(band)));
    sources[t]->read(band, values);
    const bool is_whole = bands[t].size() == 1;
    const std::vector<Shard> brief = is_whole ? shards_of(output.tensors[t], is_needed) : std::vector<Shard>{};
    for (const Shard& shard : is_whole ? brief : lasting[t]) {
      if (!may_meet(shard.region(), band)) continue;
      const Region part = is_whole ? Region{} : intersect(shard.region(), band);
      const Region& what = is_whole ? shard.region() : part;
      if (count(what) == 0) continue;
      const Runs runs(what, band, what);
      std::span<std::byte> bytes = elements_of(values, dtype, runs.from_span());
      if (!runs.is_single()) {
        const std::span<std::byte> gathered = scratch[thread].gathered.take(bytes_of(dtype, count(what)));
        runs.copy(dtype, bytes, gathered);
        bytes = gathered;
      }
      const std::int64_t offset = is_whole ? 0 : bytes_of(dtype, Runs(what, what, shard.region()).to_span().begin);
      if (shard.checksum) shard.checksum->add(offset, bytes);
      for (const Piece* piece : shard.pieces) {
        if (options.wanted[piece->file]) sink.write(thread, piece->file, piece->offset_bytes + offset, bytes);
      }
    }
    record_checksums(brief);
  });
  sink.finish();
  std::ranges::for_each(lasting, record_checksums);
}

}  // namespace shardwright
