#include "transfer/verifier.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/buffer.hpp"
#include "base/parallel.hpp"

namespace shardwright {
namespace {

/// It stays in the L2 cache between being read and being hashed.
constexpr std::int64_t completing_step_bytes = 256 << 10;

void put_in_order(std::vector<Extent>& extents) {
  std::ranges::stable_sort(extents, {}, &Extent::bytes);
  extents.erase(std::unique(extents.begin(), extents.end()), extents.end());
  // Only damage makes extents overlap. One that is cut short here fails when it is read.
  for (std::size_t e = 1; e < extents.size(); ++e)
    extents[e - 1].bytes.end = std::min(extents[e - 1].bytes.end, extents[e].bytes.begin);
  std::erase_if(extents, [](const Extent& extent) { return extent.bytes.size() <= 0; });
}

}  // namespace

void settle_extents(Checkpoint& checkpoint) {
  for (const StoredTensor& tensor : checkpoint.tensors) {
    for (const Piece& piece : tensor.pieces) {
      if (!piece.checksum) continue;
      if (const Range bytes = place_of(piece, tensor.dtype).bytes; bytes.size() > 0)
        checkpoint.files[piece.file].extents.push_back({bytes, *piece.checksum, piece.checksum_kind});
    }
  }
  for (StoredFile& file : checkpoint.files) put_in_order(file.extents);
}

FileRange place_of(const Piece& piece, DType dtype) {
  std::int64_t elements = piece.literal.empty() ? count(piece.region) : 0;
  if (elements > 0 && !piece.strides.empty()) {
    elements = 1;
    for (std::size_t d = 0; d < piece.strides.size(); ++d) elements += (count(piece.region[d]) - 1) * piece.strides[d];
  }
  return {piece.file, {piece.offset_bytes, piece.offset_bytes + bytes_of(dtype, elements)}};
}

std::span<const Extent> extents_at(const Checkpoint& checkpoint, FileRange place) {
  if (place.bytes.size() == 0) return {};
  const std::vector<Extent>& all = checkpoint.files[place.file].extents;
  const auto first = std::partition_point(all.begin(), all.end(),
                                          [&](const Extent& one) { return one.bytes.end <= place.bytes.begin; });
  return {first,
          std::partition_point(first, all.end(), [&](const Extent& one) { return one.bytes.begin < place.bytes.end; })};
}

Verifier::Verifier(const Checkpoint& checkpoint, const FilePool& files) : checkpoint_(checkpoint), files_(files) {
  verdicts_.reserve(checkpoint.files.size());
  for (const StoredFile& file : checkpoint.files) verdicts_.emplace_back(file.extents.size());
}

std::atomic<Verifier::Verdict>& Verifier::verdict(std::size_t file, const Extent& extent) const {
  return verdicts_[file][&extent - checkpoint_.files[file].extents.data()];
}

std::shared_ptr<Verifier::Partial> Verifier::partial(std::size_t file, const Extent& extent) const {
  if (verdict(file, extent) != Verdict::open) return nullptr;
  const std::lock_guard lock(mutex_);
  if (verdict(file, extent) != Verdict::open) return nullptr;
  std::shared_ptr<Partial>& found = partials_[&extent];
  if (!found) found = std::make_shared<Partial>(extent);
  return found;
}

void Verifier::judge(std::size_t file, const Extent& extent, std::uint64_t found) const {
  const std::lock_guard lock(mutex_);
  if (verdict(file, extent) != Verdict::damaged)
    verdict(file, extent) = found == extent.checksum ? Verdict::sound : Verdict::damaged;
  partials_.erase(&extent);
}

void Verifier::read(std::size_t file, std::int64_t offset, std::span<std::byte> out) const {
  files_.open(file)->read(offset, out);
  const Range all{offset, offset + std::ssize(out)};
  for (const Extent& extent : extents_at(checkpoint_, {file, all})) {
    const Range common{std::max(all.begin, extent.bytes.begin), std::min(all.end, extent.bytes.end)};
    const std::span<const std::byte> bytes = slice(out, common.begin - offset, common.size());
    if (common == extent.bytes) {
      judge(file, extent, checksum_of(bytes, extent.kind));
    } else if (const auto so_far = partial(file, extent)) {
      so_far->checksum.add(common.begin - extent.bytes.begin, bytes);
      if (so_far->checksum.is_complete()) judge(file, extent, so_far->checksum.value());
    }
  }
}

void Verifier::complete(FileRange place) const {
  for (const Extent& extent : extents_at(checkpoint_, place)) {
    const auto so_far = partial(place.file, extent);
    if (!so_far) continue;
    const std::lock_guard lock(so_far->completing);
    const auto file = files_.open(place.file);
    Buffer buffer;
    for (const Range& gap : so_far->checksum.missing()) {
      for (std::int64_t at = gap.begin; at < gap.end; at += completing_step_bytes) {
        const std::span<std::byte> bytes = buffer.take(std::min(completing_step_bytes, gap.end - at));
        file->read(extent.bytes.begin + at, bytes);
        so_far->checksum.add(at, bytes);
      }
    }
    judge(place.file, extent, so_far->checksum.value());
  }
}

bool Verifier::fails(FileRange place) const {
  return std::ranges::any_of(extents_at(checkpoint_, place),
                             [&](const Extent& extent) { return verdict(place.file, extent) == Verdict::damaged; });
}

std::vector<std::string> Verifier::audit_rest(Work& work) const {
  std::vector<FileRange> rest;
  std::int64_t total_bytes = 0;
  for (std::size_t file = 0; file < verdicts_.size(); ++file) {
    for (const Extent& extent : checkpoint_.files[file].extents) {
      if (verdict(file, extent) != Verdict::open) continue;
      rest.push_back({file, extent.bytes});
      total_bytes += extent.bytes.size();
    }
  }
  if (rest.empty()) return {};
  work.begin("checking", total_bytes);
  parallel_for(rest.size(), work.threads(), [&](std::size_t item, std::size_t /*thread*/) {
    complete(rest[item]);
    work.advance(rest[item].bytes.size());
  });
  std::vector<std::string> problems;
  for (const FileRange& place : rest) {
    if (!fails(place)) continue;
    problems.push_back(fmt::format("the checksum fails in {}, whose bytes {} to {} changed after it was written",
                                   files_.path(place.file).string(), place.bytes.begin, place.bytes.end));
  }
  return problems;
}

}  // namespace shardwright
