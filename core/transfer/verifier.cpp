#include "transfer/verifier.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <shardwright/text.hpp>
#include <shardwright/work.hpp>
#include <utility>

#include "base/buffer.hpp"
#include "transfer/read_plan.hpp"
#include "transfer/streaming.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t max_expected_extent_bytes = 32 << 20;
constexpr std::size_t max_described = 32;
/// A debt is the file's number, and below it the extent's.
constexpr int extent_bits = 32;
constexpr std::uint64_t debt_of_all = ~std::uint64_t{0};

// Source::read() takes no tally, and only reading shows all that a wrapper needs.
thread_local Verifier::Tally* tally_of_thread = nullptr;

std::pair<std::size_t, std::size_t> file_and_extent(std::uint64_t debt) {
  return {debt >> extent_bits, static_cast<std::uint32_t>(debt)};
}

void put_in_order(std::vector<Extent>& extents) {
  if (!std::ranges::is_sorted(extents, {}, &Extent::bytes)) std::ranges::stable_sort(extents, {}, &Extent::bytes);
  extents.erase(std::unique(extents.begin(), extents.end()), extents.end());
  // Only damage makes extents overlap. One that is cut short here fails when it is read.
  for (std::size_t e = 1; e < extents.size(); ++e)
    extents[e - 1].bytes.end = std::min(extents[e - 1].bytes.end, extents[e].bytes.begin);
  std::erase_if(extents, [](const Extent& extent) { return extent.bytes.size() <= 0; });
  extents.shrink_to_fit();
}

}  // namespace

void settle_extents(Checkpoint& checkpoint) {
  std::vector<std::size_t> added(checkpoint.files.size());
  for (const StoredTensor& tensor : checkpoint.tensors) {
    for (const Piece& piece : tensor.pieces) {
      if (piece.checksum && piece.literal.empty()) ++added[piece.file];
    }
  }
  for (std::size_t f = 0; f < added.size(); ++f)
    checkpoint.files[f].extents.reserve(checkpoint.files[f].extents.size() + added[f]);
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
  if (first != all.end() && first->bytes == place.bytes) return {first, 1};
  return {first,
          std::partition_point(first, all.end(), [&](const Extent& one) { return one.bytes.begin < place.bytes.end; })};
}

std::string failure_in(const Location& file) {
  return fmt::format("the checksum fails in {}, whose bytes changed after it was written", file.string());
}

Verifier::Verifier(const Checkpoint& checkpoint, const SourceFiles& files) : checkpoint_(checkpoint), files_(files) {
  stages_.reserve(checkpoint.files.size());
  for (const StoredFile& file : checkpoint.files) stages_.emplace_back(file.extents.size());
}

std::atomic<Verifier::Stage>& Verifier::stage(std::size_t file, const Extent& extent) const {
  return stages_[file][&extent - checkpoint_.files[file].extents.data()];
}

std::shared_ptr<Verifier::Partial> Verifier::partial(std::size_t file, const Extent& extent) const {
  if (stage(file, extent) >= Stage::sound) return nullptr;
  const std::lock_guard lock(mutex_);
  if (stage(file, extent) >= Stage::sound) return nullptr;
  std::shared_ptr<Partial>& found = partials_[&extent];
  if (!found) found = std::make_shared<Partial>(extent);
  return found;
}

void Verifier::advance(std::size_t file, const Extent& extent, Stage to) const {
  std::atomic<Stage>& now = stage(file, extent);
  for (Stage seen = now; seen < to && !now.compare_exchange_weak(seen, to);) {
  }
}

void Verifier::judge(std::size_t file, const Extent& extent, std::uint64_t found) const {
  if (found != extent.checksum) has_found_damage_ = true;
  const std::lock_guard lock(mutex_);
  advance(file, extent, found == extent.checksum ? Stage::sound : Stage::damaged);
  partials_.erase(&extent);
}

void Verifier::read(std::size_t file, std::int64_t offset, std::span<std::byte> out) const {
  files_.read(file, offset, out);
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
    const std::int64_t step_bytes = step_bytes_for(files_.path(place.file));
    Buffer buffer;
    for (const Range& gap : so_far->checksum.missing()) {
      for (std::int64_t at = gap.begin; at < gap.end; at += step_bytes) {
        const std::span<std::byte> bytes = buffer.take(std::min(step_bytes, gap.end - at));
        files_.read(place.file, extent.bytes.begin + at, bytes);
        so_far->checksum.add(at, bytes);
      }
    }
    judge(place.file, extent, so_far->checksum.value());
  }
}

void Verifier::expect(FileRange place, ReadPlan& plan) const {
  for (const Extent& extent : extents_at(checkpoint_, place)) {
    if (stage(place.file, extent) < Stage::sound && extent.bytes.size() <= max_expected_extent_bytes)
      plan.add(files_, place.file, extent.bytes);
  }
}

Ranges Verifier::missing(std::size_t file, const Extent& extent) const {
  const std::lock_guard lock(mutex_);
  if (stage(file, extent) >= Stage::sound) return {};
  const auto so_far = partials_.find(&extent);
  if (so_far == partials_.end()) return {extent.bytes};
  Ranges gaps = so_far->second->checksum.missing();
  for (Range& gap : gaps) gap = {extent.bytes.begin + gap.begin, extent.bytes.begin + gap.end};
  return gaps;
}

void Verifier::defer(FileRange place) const {
  for (const Extent& extent : extents_at(checkpoint_, place)) {
    if (stage(place.file, extent) == Stage::sound) continue;
    advance(place.file, extent, Stage::begun);
    if (tally_of_thread != nullptr && tally_of_thread->verifier_ == this) {
      const auto number = static_cast<std::uint64_t>(&extent - checkpoint_.files[place.file].extents.data());
      tally_of_thread->debts_.push_back(std::uint64_t{place.file} << extent_bits | number);
    } else {
      has_untallied_ = true;
    }
  }
}

Verifier::Tally::Tally(const Verifier* verifier, Debts& debts)
    : verifier_(verifier), debts_(debts), outer_(std::exchange(tally_of_thread, this)) {}

Verifier::Tally::~Tally() { tally_of_thread = outer_; }

Verifier::Debts Verifier::unpaid(Debts debts) const {
  if (has_untallied_) return {debt_of_all};
  std::erase_if(debts, [&](std::uint64_t debt) {
    const auto [file, extent] = file_and_extent(debt);
    return stages_[file][extent] == Stage::sound;
  });
  std::ranges::sort(debts);
  debts.erase(std::unique(debts.begin(), debts.end()), debts.end());
  return debts;
}

void Verifier::take_over(const Debts& debts) const {
  for (const std::uint64_t debt : debts) {
    if (const auto [file, extent] = file_and_extent(debt); file < stages_.size() && extent < stages_[file].size()) {
      advance(file, checkpoint_.files[file].extents[extent], Stage::begun);
    } else {
      owes_all_ = true;
    }
  }
}

bool Verifier::is_begun(FileRange place) const {
  return std::ranges::any_of(extents_at(checkpoint_, place),
                             [&](const Extent& extent) { return stage(place.file, extent) >= Stage::begun; });
}

bool Verifier::fails(FileRange place) const {
  return has_found_damage_ && std::ranges::any_of(extents_at(checkpoint_, place), [&](const Extent& extent) {
           return stage(place.file, extent) == Stage::damaged;
         });
}

std::vector<std::string> Verifier::finish(Work& work) const {
  return judge_all(owes_all_ ? Stage::unread : Stage::begun, work);
}

std::vector<std::string> Verifier::audit_rest(Work& work) const { return judge_all(Stage::unread, work); }

std::vector<std::string> Verifier::judge_all(Stage least, Work& work) const {
  std::vector<FileRange> open;
  std::vector<FileRange> gaps;
  std::vector<Bands> bands;
  for (std::size_t file = 0; file < stages_.size(); ++file) {
    for (const Extent& extent : checkpoint_.files[file].extents) {
      if (stage(file, extent) < least || stage(file, extent) >= Stage::sound) continue;
      open.push_back({file, extent.bytes});
      for (const Range& gap : missing(file, extent)) {
        gaps.push_back({file, gap});
        bands.emplace_back(Shape{gap.size()}, DType::u8);
      }
    }
  }
  if (open.empty()) return {};
  const auto bytes_at = [&](std::size_t gap, const Region& band) {
    return Range{gaps[gap].bytes.begin + band[0][0].begin, gaps[gap].bytes.begin + band[0][0].end};
  };
  const auto name = [&](std::size_t gap, const Region& band, ReadPlan& plan) {
    const FetchedFiles* fetching = plan.fetching_of(files_);
    if (fetching != nullptr && fetching->is_fetched[gaps[gap].file])
      plan.add(files_, gaps[gap].file, bytes_at(gap, band));
  };
  std::vector<Buffer> scratch(work.threads());
  const auto visit = [&](std::size_t gap, const Region& band, std::size_t thread) {
    read(gaps[gap].file, bytes_at(gap, band).begin, scratch[thread].take(count(band)));
  };
  for_each_band(bands, {"checking", name, visit}, work);
  std::vector<std::string> problems;
  for (const FileRange& place : open) {
    // Another thread may have read its last bytes, and not judged it yet.
    complete(place);
    if (!fails(place)) continue;
    // Each description goes through all the tensors.
    problems.push_back(problems.size() < max_described ? describe_damage(place) : failure_in(files_.path(place.file)));
  }
  return problems;
}

std::string Verifier::describe_damage(FileRange place) const {
  std::vector<std::string> names;
  for (const StoredTensor& tensor : checkpoint_.tensors) {
    const auto is_there = [&](const Piece& piece) {
      const Range bytes = piece.file == place.file ? place_of(piece, tensor.dtype).bytes : Range{};
      return std::max(bytes.begin, place.bytes.begin) < std::min(bytes.end, place.bytes.end);
    };
    if (std::ranges::any_of(tensor.pieces, is_there)) names.push_back(tensor.name);
  }
  return fmt::format("{}: {}",
                     names.empty() ? fmt::format("bytes {} to {}", place.bytes.begin, place.bytes.end) : some_of(names),
                     failure_in(files_.path(place.file)));
}

}  // namespace shardwright
