#include "transfer/stored_source.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>

#include "base/buffer.hpp"
#include "base/text.hpp"
#include "transfer/bands.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t least_read_bytes = 256;
constexpr std::int64_t max_read_bytes = 1 << 20;
constexpr std::int64_t max_turned_bytes = 8 << 20;

/// The dim of `what` whose indices lie farthest apart in the piece.
std::size_t outermost_dim(const Region& what, const Piece& piece) {
  const Shape strides = piece.strides.empty() ? dense_strides(piece.region) : piece.strides;
  const auto reach = [&](std::size_t d) { return count(what[d]) > 1 ? strides[d] : -1; };
  std::size_t outermost = 0;
  for (std::size_t d = 1; d < what.size(); ++d) outermost = reach(d) > reach(outermost) ? d : outermost;
  return outermost;
}

/// In a transposed piece, the dim before the last along which `what` is contiguous.
std::optional<std::size_t> contiguous_dim(const Region& what, const Piece& piece, DType dtype) {
  for (std::size_t d = 0; d + 1 < piece.strides.size() && piece.strides.back() > 1; ++d) {
    if (piece.strides[d] == 1 && count(what[d]) > 1 && bits_of(dtype) >= 8) return d;
  }
  return std::nullopt;
}

/// Reads `what` in the order that the file has it, and then turns it. Reading it in its own order would go through
/// all of the piece for each band.
void read_transposed(const File& file, const Piece& piece, std::size_t dim, DType dtype, const Region& what,
                     const Region& region, std::span<std::byte> out) {
  const auto turned = [&](auto dims) {
    std::swap(dims[dim], dims.back());
    return dims;
  };
  Buffer buffer;
  const std::span<std::byte> bytes = buffer.take(bytes_of(dtype, count(what)));
  Runs(turned(what), turned(piece.region), turned(what), turned(piece.strides)).for_each([&](Runs::Run run) {
    file.read(piece.offset_bytes + bytes_of(dtype, run.from), elements_of(bytes, dtype, {run.to, run.to + run.size}));
  });
  Runs(what, what, region, turned(dense_strides(turned(what)))).copy(dtype, bytes, out);
}

}  // namespace

OpenCheckpoint::OpenCheckpoint(Checkpoint contents)
    : checkpoint(std::move(contents)), files(checkpoint, File::Mode::read) {}

StoredSource::StoredSource(std::shared_ptr<const OpenCheckpoint> from, const StoredTensor& tensor, ReadOptions options)
    : from_(std::move(from)), tensor_(tensor), options_(options), coverage_(coverage_of(tensor)) {
  for (const Piece& piece : tensor.pieces) {
    checksums_.push_back(piece.checksum ? std::make_unique<Checksum>(bytes_of(tensor.dtype, count(piece.region)))
                                        : nullptr);
  }
  damaged_ = coverage_.gap.has_value();
}

void StoredSource::read(const Region& region, std::span<std::byte> out) const {
  const std::size_t pieces = tensor_.pieces.size();
  // Backwards, so that where pieces overlap the first one's values stay.
  for (std::size_t p = pieces; p-- > 0;) {
    if (coverage_.roles[p].adds && may_meet(tensor_.pieces[p].region, region)) fill_from(p, region, out);
  }
  for (std::size_t p = 0; options_.compare_replicas && p < pieces; ++p) {
    if (coverage_.roles[p].repeats && may_meet(tensor_.pieces[p].region, region)) compare_with(p, region, out);
  }
  throw_if_damaged();
}

bool StoredSource::read_from_rank(std::int64_t rank, const Region& region, std::span<std::byte> out) const {
  for (std::size_t p = 0; p < tensor_.pieces.size(); ++p) {
    if (from_->checkpoint.files[tensor_.pieces[p].file].rank != rank || tensor_.pieces[p].region != region) continue;
    fill_from(p, region, out);
    if (const std::string problem = checksum_problem(p); !problem.empty()) {
      throw Error(fmt::format("{} is damaged", from_->checkpoint.folder.string()),
                  {.cause = problem, .works = "copy or write the checkpoint again"});
    }
    return true;
  }
  return false;
}

std::string StoredSource::checksum_problem(std::size_t piece) const {
  const Piece& stored = tensor_.pieces[piece];
  if (!stored.checksum || !checksums_[piece]->contradicts(*stored.checksum)) return {};
  return fmt::format("{}: the checksum fails in {}, whose bytes changed after it was written", tensor_.name,
                     from_->files.path(stored.file).string());
}

void StoredSource::fetch(std::size_t piece, std::int64_t offset, std::span<std::byte> out) const {
  const Piece& stored = tensor_.pieces[piece];
  if (stored.literal.empty()) {
    from_->files.open(stored.file)->read(stored.offset_bytes + offset, out);
  } else {
    std::ranges::copy(bytes_in(stored.literal).subspan(offset, out.size()), out.begin());
  }
  if (!stored.checksum) return;
  checksums_[piece]->add(offset, out);
  if (checksums_[piece]->contradicts(*stored.checksum)) damaged_ = true;
}

void StoredSource::fill_from(std::size_t piece, const Region& region, std::span<std::byte> out) const {
  const Piece& stored = tensor_.pieces[piece];
  const Region what = intersect(stored.region, region);
  if (count(what) == 0) return;
  const DType dtype = tensor_.dtype;
  const Runs all(what, stored.region, region, stored.strides);
  // One rank's columns are read row by row, unless a checksum needs the bytes between them anyway.
  const bool is_sparse = stored.literal.empty() && (!stored.checksum || options_.skips_gaps) &&
                         3 * count(what) <= 2 * all.from_span().size() &&
                         all.shortest() * bits_of(dtype) >= 8 * least_read_bytes;
  if (all.is_single())
    return fetch(piece, bytes_of(dtype, all.from_span().begin), elements_of(out, dtype, all.to_span()));
  if (const auto dim = contiguous_dim(what, stored, dtype);
      dim && count(what) * bits_of(dtype) <= 8 * max_turned_bytes && all.from_span().size() > 2 * count(what))
    return read_transposed(*from_->files.open(stored.file), stored, *dim, dtype, what, region, out);
  if (is_sparse) {
    const auto file = from_->files.open(stored.file);
    all.for_each([&](Runs::Run run) {
      file->read(stored.offset_bytes + bytes_of(dtype, run.from), elements_of(out, dtype, {run.to, run.to + run.size}));
    });
    return;
  }
  stream(piece, what, region,
         [&](const Runs& runs, std::span<const std::byte> bytes) { runs.copy(dtype, bytes, out); });
}

void StoredSource::compare_with(std::size_t piece, const Region& region, std::span<const std::byte> held) const {
  const Region what = intersect(tensor_.pieces[piece].region, region);
  if (count(what) == 0) return;
  const DType dtype = tensor_.dtype;
  Difference difference;
  stream(piece, what, region, [&](const Runs& runs, std::span<const std::byte> bytes) {
    runs.for_each([&](Runs::Run run) {
      const std::int64_t from = run.from - runs.from_span().begin;
      difference += Difference::between(dtype, elements_of(bytes, dtype, {from, from + run.size}), dtype,
                                        elements_of(held, dtype, {run.to, run.to + run.size}));
    });
  });
  if (difference.elements == 0) return;
  const std::lock_guard lock(mutex_);
  differences_[piece] += difference;
  damaged_ = true;
}

/// Reads the stretch of the piece that holds `what`, in halves until each is small enough.
void StoredSource::stream(std::size_t piece, const Region& what, const Region& region, const Use& use) const {
  const Piece& stored = tensor_.pieces[piece];
  const Runs runs(what, stored.region, region, stored.strides);
  const std::int64_t size = bytes_of(tensor_.dtype, runs.from_span().size());
  if (size <= max_read_bytes || bits_of(tensor_.dtype) < 8) {
    Buffer buffer;
    const std::span<std::byte> bytes = buffer.take(size);
    fetch(piece, bytes_of(tensor_.dtype, runs.from_span().begin), bytes);
    use(runs, bytes);
    return;
  }
  const std::size_t d = outermost_dim(what, stored);
  const std::int64_t indices = count(what[d]);
  for (const Range half : {Range{0, indices / 2}, Range{indices / 2, indices}}) {
    Region part = what;
    part[d] = select(what[d], {half});
    stream(piece, part, region, use);
  }
}

void StoredSource::finish() const {
  Buffer buffer;
  for (std::size_t p = 0; p < checksums_.size(); ++p) {
    if (!checksums_[p] || checksums_[p]->untouched()) continue;
    for (const Range& gap : checksums_[p]->missing()) {
      for (std::int64_t at = gap.begin; at < gap.end; at += max_read_bytes)
        fetch(p, at, buffer.take(std::min(max_read_bytes, gap.end - at)));
    }
  }
  throw_if_damaged();
}

std::string StoredSource::holder(std::size_t piece) const {
  const StoredFile& file = from_->checkpoint.files[tensor_.pieces[piece].file];
  return file.rank ? fmt::format("rank {} ({})", *file.rank, file.name) : file.name;
}

std::vector<std::string> StoredSource::problems() const {
  std::vector<std::string> found;
  if (coverage_.gap) {
    std::vector<std::string> files;
    for (std::size_t p = 0; p < tensor_.pieces.size(); ++p) {
      if (files.empty() || files.back() != holder(p)) files.push_back(holder(p));
    }
    found.push_back(fmt::format("{}: no file holds the element {}{}", tensor_.name, bracketed(*coverage_.gap),
                                files.empty() ? "" : ", a gap between its pieces in " + some_of(files, 8)));
  }
  for (std::size_t p = 0; p < checksums_.size(); ++p) {
    if (std::string problem = checksum_problem(p); !problem.empty()) found.push_back(std::move(problem));
  }
  const std::lock_guard lock(mutex_);
  for (const auto& [piece, difference] : differences_) {
    std::size_t first = 0;
    while (count(intersect(tensor_.pieces[first].region, tensor_.pieces[piece].region)) == 0) ++first;
    found.push_back(fmt::format("{}: the replicas on {} and {} disagree: {}", tensor_.name, holder(first),
                                holder(piece), to_string(difference)));
  }
  return found;
}

void StoredSource::throw_if_damaged() const {
  if (!damaged_ || !options_.throw_on_damage) return;
  // The first sign of damage seldom tells the whole of it, so the tensor is read again from its start.
  const StoredSource audit(from_, tensor_, {.compare_replicas = options_.compare_replicas, .throw_on_damage = false});
  const Bands bands(tensor_.shape, tensor_.dtype);
  Buffer buffer;
  for (std::int64_t b = 0; b < bands.size(); ++b)
    audit.read(bands[b], buffer.take(bytes_of(tensor_.dtype, count(bands[b]))));
  std::vector<std::string> found = audit.problems();
  if (found.empty()) found = problems();
  found.resize(std::min<std::size_t>(found.size(), 8));
  throw Error(
      fmt::format("{} is damaged", from_->checkpoint.folder.string()),
      {.cause = join(found, "\n         "),
       .works = audit.differences_.empty() ? "copy or write the checkpoint again"
                                           : "--replicas first takes the lowest rank's copy and ignores the others"});
}

}  // namespace shardwright
