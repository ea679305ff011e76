#include "transfer/stored_source.hpp"

#include <fmt/format.h>

#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "base/buffer.hpp"
#include "base/file.hpp"
#include "transfer/bands.hpp"
#include "transfer/read_plan.hpp"
#include "transfer/streaming.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t least_read_bytes = 256;
constexpr std::int64_t max_read_bytes = 1 << 20;
constexpr std::int64_t max_turned_bytes = 8 << 20;
constexpr std::size_t max_ranges_at_once = 4096;
constexpr std::size_t max_problems_told = 8;

/// The dim of `what` whose indices lie farthest apart in the piece.
std::size_t outermost_dim(const Region& what, const Piece& piece) {
  const Shape strides = piece.strides.empty() ? dense_strides(piece.region) : *piece.strides;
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

/// Asks for many runs at once, which a distant storage can join.
void read_runs(const SourceFiles& files, const Piece& piece, DType dtype, const Runs& runs, std::span<std::byte> out) {
  std::vector<ByteRange> ranges;
  runs.for_each([&](Runs::Run run) {
    if (ranges.size() == max_ranges_at_once) {
      files.read_ranges(piece.file, ranges);
      ranges.clear();
    }
    ranges.push_back(
        {piece.offset_bytes + bytes_of(dtype, run.from), elements_of(out, dtype, {run.to, run.to + run.size})});
  });
  files.read_ranges(piece.file, ranges);
}

/// Reads `what` in the order that the file has it, and then turns it. Reading it in its own order would go through
/// all of the piece for each band.
void read_transposed(const SourceFiles& files, const Piece& piece, std::size_t dim, DType dtype, const Region& what,
                     const Region& region, std::span<std::byte> out) {
  const auto turned = [&](auto dims) {
    std::swap(dims[dim], dims.back());
    return dims;
  };
  Buffer buffer;
  const std::span<std::byte> bytes = buffer.take(bytes_of(dtype, count(what)));
  read_runs(files, piece, dtype, Runs(turned(what), turned(*piece.region), turned(what), turned(*piece.strides)),
            bytes);
  Runs(what, what, region, turned(dense_strides(turned(what)))).copy(dtype, bytes, out);
}

/// Whether to read run by run, as for one rank's columns. Not if a checksum needs the bytes between them anyway, unless
/// the piece is a view: many of those may share the bytes, and each would read them all.
bool is_sparse(const Checkpoint& checkpoint, const Piece& piece, DType dtype, const Region& what, const Runs& runs) {
  return piece.literal.empty() && 3 * count(what) <= 2 * runs.from_span().size() &&
         runs.shortest() * bits_of(dtype) >= 8 * least_read_bytes &&
         (!piece.strides.empty() || extents_at(checkpoint, place_of(piece, dtype)).empty());
}

/// The elements to read for `runs`. Where a checksum needs them anyway, that is whole rows: else each band of one
/// rank's columns would leave a sliver, which takes memory until a read of its own fetches it.
Range stretch_for(const Checkpoint& checkpoint, const Piece& piece, DType dtype, const Runs& runs) {
  const Range span = runs.from_span();
  if (runs.is_single() || !piece.strides.empty() || bits_of(dtype) < 8) return span;
  const std::int64_t row = count(piece.region.back());
  const Range rows{span.begin / row * row, ceil_divide(span.end, row) * row};
  const bool gains = rows != span && bytes_of(dtype, row) <= max_read_bytes;
  return gains && !extents_at(checkpoint, place_of(piece, dtype)).empty() ? rows : span;
}

Error damage_in(const Checkpoint& checkpoint, std::vector<std::string> problems, std::string works = {}) {
  const bool has_crcs = std::ranges::any_of(checkpoint.files, [](const StoredFile& file) {
    return !file.extents.empty() && file.extents.front().kind == ChecksumKind::crc32;
  });
  if (works.empty()) {
    works = "copy or write the checkpoint again";
    if (has_crcs) works += "; if it was edited in place on purpose, load it and save it with the program that wrote it";
  }
  problems.resize(std::min(problems.size(), max_problems_told));
  return Error(fmt::format("{} is damaged", checkpoint.folder.string()),
               {.cause = join(problems, "\n         "), .works = works});
}

std::shared_ptr<const Assembly> assembly_of(const OpenCheckpoint& from, const StoredTensor& tensor) {
  const std::lock_guard lock(from.mutex);
  return from.assemblies.of(tensor, [&] { return Assembly(tensor); });
}

}  // namespace

Assembly::Assembly(const StoredTensor& tensor) : coverage(coverage_of(tensor)) {
  const Region all = whole(tensor.shape);
  const auto lies_within = [&](const Piece& piece) {
    return count(piece.region) > 0 && piece.region == intersect(piece.region, all);
  };
  if (count(all) > max_read_bytes || !std::ranges::all_of(tensor.pieces, lies_within)) return;
  for (const Piece& piece : tensor.pieces) runs.emplace_back(piece.region, piece.region, all, piece.strides);
}

OpenCheckpoint::OpenCheckpoint(Checkpoint contents)
    : checkpoint(std::move(contents)), files(checkpoint), verifier(checkpoint, files) {}

void OpenCheckpoint::finish(Work& work) const {
  if (auto problems = verifier.finish(work); !problems.empty()) throw damage_in(checkpoint, std::move(problems));
}

bool has_checksums(const Checkpoint& checkpoint) {
  return std::ranges::all_of(checkpoint.tensors, [&](const StoredTensor& tensor) {
    return std::ranges::all_of(tensor.pieces, [&](const Piece& piece) {
      const FileRange place = place_of(piece, tensor.dtype);
      return place.bytes.size() == 0 || !extents_at(checkpoint, place).empty();
    });
  });
}

StoredSource::StoredSource(std::shared_ptr<const OpenCheckpoint> from, const StoredTensor& tensor, ReadOptions options)
    : from_(std::move(from)),
      tensor_(tensor),
      assembly_(assembly_of(*from_, tensor)),
      options_(options),
      is_inconsistent_(coverage().gap.has_value()) {}

void StoredSource::read(const Region& region, std::span<std::byte> out) const {
  bool is_sound = true;
  if (takes_round_trips(region)) {
    scan_region(
        region, tensor_.dtype, [&](const Region& part, ReadPlan& plan) { expect_values(part, true, plan); },
        [&](const RegionPart& part) {
          is_sound = gather(part.region, slice(out, part.bytes.begin, part.bytes.size()), true) && is_sound;
        });
    for (std::size_t p = 0; p < tensor_.pieces.size(); ++p)
      is_sound = (!is_read(p, region) || passes(p, may_defer())) && is_sound;
  } else {
    is_sound = gather(region, out, may_defer());
  }
  if (!is_sound || is_inconsistent_) report_damage();
}

bool StoredSource::is_read(std::size_t piece, const Region& region) const {
  const Region& held = tensor_.pieces[piece].region;
  return (coverage().roles[piece].adds || (options_.compare_replicas && coverage().roles[piece].repeats)) &&
         may_meet(held, region) && count(intersect(held, region)) > 0;
}

/// Whether it is distant, has not been fetched, and would be read in several steps.
bool StoredSource::takes_round_trips(const Region& region) const {
  if (from_->checkpoint.folder.is_local() || bits_of(tensor_.dtype) < 8) return false;
  std::size_t steps = 0;
  for (std::size_t p = 0; p < tensor_.pieces.size() && steps < 2; ++p) {
    const Piece& piece = tensor_.pieces[p];
    if (!piece.literal.empty() || !is_read(p, region)) continue;
    const Region what = intersect(piece.region, region);
    const Runs runs(what, piece.region, region, piece.strides);
    const bool is_one_stretch = bytes_of(tensor_.dtype, runs.from_span().size()) <= max_read_bytes &&
                                !is_sparse(from_->checkpoint, piece, tensor_.dtype, what, runs);
    steps += runs.is_single() || is_one_stretch ? 1 : 2;
  }
  return steps > 1 && !is_fetched([&](ReadPlan& plan) { expect_values(region, true, plan); });
}

/// Returns whether its checksums pass.
bool StoredSource::gather(const Region& region, std::span<std::byte> out, bool may_defer) const {
  const std::size_t pieces = tensor_.pieces.size();
  bool is_sound = true;
  // Backwards, so that where pieces overlap the first one's values stay.
  for (std::size_t p = pieces; p-- > 0;) {
    if (coverage().roles[p].adds && may_meet(tensor_.pieces[p].region, region) && fill_from(p, region, out))
      is_sound = passes(p, may_defer) && is_sound;
  }
  for (std::size_t p = 0; options_.compare_replicas && p < pieces; ++p) {
    if (coverage().roles[p].repeats && may_meet(tensor_.pieces[p].region, region) && compare_with(p, region, out))
      is_sound = passes(p, may_defer) && is_sound;
  }
  return is_sound;
}

void StoredSource::expect(const Region& region, ReadPlan& plan) const { expect_values(region, may_defer(), plan); }

void StoredSource::expect_values(const Region& region, bool may_defer, ReadPlan& plan) const {
  const FetchedFiles* fetching = plan.fetching_of(from_->files);
  for (std::size_t p = 0; fetching != nullptr && p < tensor_.pieces.size(); ++p) {
    const Piece& piece = tensor_.pieces[p];
    const bool is_compared = options_.compare_replicas && coverage().roles[p].repeats;
    if (!piece.literal.empty() || !fetching->is_fetched[piece.file] || !is_read(p, region)) continue;
    expect_from(piece, intersect(piece.region, region), is_compared, fetching->limits, plan);
    if (!may_defer) from_->verifier.expect(place_of(piece, tensor_.dtype), plan);
  }
}

void StoredSource::expect_from(const Piece& piece, const Region& what, bool is_compared, const ReadLimits& limits,
                               ReadPlan& plan) const {
  const DType dtype = tensor_.dtype;
  const auto add = [&](Range elements) {
    const std::int64_t end = ceil_divide(elements.end * bits_of(dtype), 8);
    plan.add(from_->files, piece.file,
             {piece.offset_bytes + elements.begin * bits_of(dtype) / 8, piece.offset_bytes + end});
  };
  if (const auto dim = contiguous_dim(what, piece, dtype)) {
    // Each band has a sliver of every stored row. Named as whole rows, they are fetched once for all the bands.
    Region rows = what;
    rows[*dim] = piece.region[*dim];
    return add(Runs(rows, piece.region, rows, piece.strides).from_span());
  }
  const Runs runs(what, piece.region, what, piece.strides);
  std::int64_t requests = 0;
  if (!is_compared && is_sparse(from_->checkpoint, piece, dtype, what, runs))
    runs.for_each([&](Runs::Run /*run*/) { ++requests; });
  const std::int64_t holes_bytes = (runs.from_span().size() - count(what)) * bits_of(dtype) / 8;
  if (requests == 0 || holes_bytes <= requests * limits.hole_bytes)
    return add(stretch_for(from_->checkpoint, piece, dtype, runs));
  runs.for_each([&](Runs::Run run) { add({run.from, run.from + run.size}); });
}

std::optional<std::size_t> StoredSource::piece_of_rank(std::int64_t rank, const Region& region) const {
  for (std::size_t p = 0; p < tensor_.pieces.size(); ++p) {
    if (from_->checkpoint.files[tensor_.pieces[p].file].rank == rank && tensor_.pieces[p].region == region) return p;
  }
  return std::nullopt;
}

bool StoredSource::read_from_rank(std::int64_t rank, const Region& region, std::span<std::byte> out) const {
  const std::optional<std::size_t> p = piece_of_rank(rank, region);
  if (p && fill_from(*p, region, out) && !passes(*p, false)) throw damage_in(from_->checkpoint, {checksum_problem(*p)});
  return p.has_value();
}

bool StoredSource::expect_from_rank(std::int64_t rank, const Region& region, ReadPlan& plan) const {
  const std::optional<std::size_t> p = piece_of_rank(rank, region);
  if (!p) return false;
  const FileRange place = place_of(tensor_.pieces[*p], tensor_.dtype);
  const FetchedFiles* fetching = plan.fetching_of(from_->files);
  if (fetching != nullptr && fetching->is_fetched[place.file]) plan.add(from_->files, place.file, place.bytes);
  return true;
}

/// Of a piece that has been read from. With `may_defer`, it passes until its extents are complete.
bool StoredSource::passes(std::size_t piece, bool may_defer) const {
  const FileRange place = place_of(tensor_.pieces[piece], tensor_.dtype);
  may_defer ? from_->verifier.defer(place) : from_->verifier.complete(place);
  return !from_->verifier.fails(place);
}

std::string StoredSource::checksum_problem(std::size_t piece) const {
  const FileRange place = place_of(tensor_.pieces[piece], tensor_.dtype);
  const bool is_shared = extents_at(from_->checkpoint, place).front().bytes.size() > place.bytes.size();
  return fmt::format("{}: {}{}", tensor_.name, failure_in(from_->files.path(place.file)),
                     is_shared ? " (the checksum covers other values too)" : "");
}

void StoredSource::fetch(std::size_t piece, std::int64_t offset, std::span<std::byte> out) const {
  const Piece& stored = tensor_.pieces[piece];
  if (stored.literal.empty()) return from_->verifier.read(stored.file, stored.offset_bytes + offset, out);
  std::ranges::copy(bytes_in(*stored.literal).subspan(offset, out.size()), out.begin());
}

/// Returns whether the piece has any of the region.
bool StoredSource::fill_from(std::size_t piece, const Region& region, std::span<std::byte> out) const {
  const Piece& stored = tensor_.pieces[piece];
  const auto is_all = [](const Ranges& ranges, std::int64_t size) {
    return ranges.size() == 1 && ranges[0] == Range{0, size};
  };
  if (!assembly_->runs.empty() && std::ranges::equal(region, tensor_.shape, is_all)) {
    fill_by(assembly_->runs[piece], piece, stored.region, region, out);
    return true;
  }
  const Region what = intersect(stored.region, region);
  if (count(what) == 0) return false;
  fill_by(Runs(what, stored.region, region, stored.strides), piece, what, region, out);
  return true;
}

void StoredSource::fill_by(const Runs& all, std::size_t piece, const Region& what, const Region& region,
                           std::span<std::byte> out) const {
  const Piece& stored = tensor_.pieces[piece];
  const DType dtype = tensor_.dtype;
  const auto dim = contiguous_dim(what, stored, dtype);
  if (all.is_single()) {
    fetch(piece, bytes_of(dtype, all.from_span().begin), elements_of(out, dtype, all.to_span()));
  } else if (dim && count(what) * bits_of(dtype) <= 8 * max_turned_bytes && all.from_span().size() > 2 * count(what)) {
    read_transposed(from_->files, stored, *dim, dtype, what, region, out);
  } else if (is_sparse(from_->checkpoint, stored, dtype, what, all)) {
    read_runs(from_->files, stored, dtype, all, out);
  } else {
    stream(all, piece, what, region,
           [&](const Runs& runs, std::span<const std::byte> bytes) { runs.copy(dtype, bytes, out); });
  }
}

/// Returns whether the piece has any of the region.
bool StoredSource::compare_with(std::size_t piece, const Region& region, std::span<const std::byte> held) const {
  const Region what = intersect(tensor_.pieces[piece].region, region);
  if (count(what) == 0) return false;
  const DType dtype = tensor_.dtype;
  Difference difference;
  const Runs all(what, tensor_.pieces[piece].region, region, tensor_.pieces[piece].strides);
  stream(all, piece, what, region, [&](const Runs& runs, std::span<const std::byte> bytes) {
    runs.for_each([&](Runs::Run run) {
      const std::int64_t from = run.from - runs.from_span().begin;
      difference += Difference::between(dtype, elements_of(bytes, dtype, {from, from + run.size}), dtype,
                                        elements_of(held, dtype, {run.to, run.to + run.size}));
    });
  });
  if (difference.elements > 0) {
    const std::lock_guard lock(from_->mutex);
    differences_.resize(tensor_.pieces.size());
    differences_[piece] += difference;
    is_inconsistent_ = true;
  }
  return true;
}

/// Reads the stretch of the piece that holds `what`, in halves until each is small enough.
void StoredSource::stream(const Runs& runs, std::size_t piece, const Region& what, const Region& region,
                          const Use& use) const {
  const Piece& stored = tensor_.pieces[piece];
  const std::int64_t size = bytes_of(tensor_.dtype, runs.from_span().size());
  if (size <= max_read_bytes || bits_of(tensor_.dtype) < 8) {
    Buffer buffer;
    const Range stretch = stretch_for(from_->checkpoint, stored, tensor_.dtype, runs);
    const std::span<std::byte> bytes = buffer.take(bytes_of(tensor_.dtype, stretch.size()));
    fetch(piece, bytes_of(tensor_.dtype, stretch.begin), bytes);
    use(runs, slice(bytes, bytes_of(tensor_.dtype, runs.from_span().begin - stretch.begin), size));
    return;
  }
  const std::size_t d = outermost_dim(what, stored);
  const std::int64_t indices = count(what[d]);
  for (const Range half : {Range{0, indices / 2}, Range{indices / 2, indices}}) {
    Region part = what;
    part[d] = select(what[d], {half});
    stream(Runs(part, stored.region, region, stored.strides), piece, part, region, use);
  }
}

bool StoredSource::are_first_copies_sound() const {
  for (std::size_t p = 0; p < tensor_.pieces.size(); ++p) {
    if (coverage().roles[p].adds && from_->verifier.fails(place_of(tensor_.pieces[p], tensor_.dtype))) return false;
  }
  return true;
}

std::string StoredSource::holder(std::size_t piece) const {
  const StoredFile& file = from_->checkpoint.files[tensor_.pieces[piece].file];
  return file.rank ? fmt::format("rank {} ({})", *file.rank, file.name) : file.name;
}

std::vector<std::string> StoredSource::problems() const {
  std::vector<std::string> found;
  if (coverage().gap) {
    std::vector<std::string> files;
    for (std::size_t p = 0; p < tensor_.pieces.size(); ++p) {
      if (files.empty() || files.back() != holder(p)) files.push_back(holder(p));
    }
    found.push_back(fmt::format("{}: no file holds the element {}{}", tensor_.name, bracketed(*coverage().gap),
                                files.empty() ? "" : ", a gap between its pieces in " + some_of(files, 8)));
  }
  for (std::size_t p = 0; p < tensor_.pieces.size(); ++p) {
    if (!from_->verifier.is_begun(place_of(tensor_.pieces[p], tensor_.dtype)) || passes(p, false)) continue;
    // A view has many pieces in one file.
    if (std::string problem = checksum_problem(p); found.empty() || found.back() != problem)
      found.push_back(std::move(problem));
  }
  const std::lock_guard lock(from_->mutex);
  for (std::size_t piece = 0; piece < differences_.size(); ++piece) {
    if (differences_[piece].elements == 0) continue;
    std::size_t first = 0;
    while (count(intersect(tensor_.pieces[first].region, tensor_.pieces[piece].region)) == 0) ++first;
    found.push_back(fmt::format("{}: the replicas on {} and {} disagree: {}", tensor_.name, holder(first),
                                holder(piece), to_string(differences_[piece])));
  }
  return found;
}

void StoredSource::report_damage() const {
  if (!options_.throw_on_damage) return;
  // The first sign of damage seldom tells the whole of it, so the tensor is read again from its start.
  const StoredSource audit(from_, tensor_, {.compare_replicas = options_.compare_replicas, .throw_on_damage = false});
  Buffer buffer;
  scan_region(
      whole(tensor_.shape), tensor_.dtype, [&](const Region& part, ReadPlan& plan) { audit.expect(part, plan); },
      [&](const RegionPart& part) { audit.read(part.region, buffer.take(part.bytes.size())); });
  std::vector<std::string> found = audit.problems();
  if (found.empty()) found = problems();
  const bool is_in_replicas = !audit.differences_.empty() && are_first_copies_sound();
  throw damage_in(from_->checkpoint, std::move(found),
                  is_in_replicas ? "--replicas first takes the lowest rank's copy and ignores the others" : "");
}

}  // namespace shardwright
