#include "transfer/writer.hpp"

#include <algorithm>
#include <atomic>
#include <deque>
#include <numeric>
#include <optional>
#include <set>
#include <shardwright/checked.hpp>
#include <shardwright/work.hpp>

#include "base/buffer.hpp"
#include "storage/journal.hpp"
#include "transfer/bands.hpp"
#include "transfer/checksum.hpp"
#include "transfer/file_order.hpp"
#include "transfer/joint_source.hpp"
#include "transfer/likeness.hpp"
#include "transfer/read_back.hpp"
#include "transfer/runs.hpp"
#include "transfer/sink.hpp"
#include "transfer/streaming.hpp"
#include "transfer/unions.hpp"
#include "transfer/verifier.hpp"

namespace shardwright {
namespace {

// Large writes cost the file system less, which outweighs falling out of the L2 cache.
constexpr std::int64_t least_write_bytes = 256 << 10;
constexpr std::int64_t least_band_bytes = 1 << 20;
constexpr std::int64_t max_band_bytes = 4 << 20;

/// The pieces that hold one region. It is gathered and checksummed once for all of them.
using Shard = std::span<Piece* const>;

/// One tensor's pieces, by region.
class ByRegion {
 public:
  explicit ByRegion(std::vector<Piece*> pieces) : pieces_(std::move(pieces)) {
    std::ranges::sort(pieces_, {}, &Piece::region);
    all_.reserve(pieces_.size());
    for (auto first = pieces_.begin(), last = first; first != pieces_.end(); first = last) {
      last =
          std::find_if(first + 1, pieces_.end(), [&](const Piece* piece) { return piece->region != (*first)->region; });
      all_.emplace_back(first, last);
    }
  }
  ByRegion(const ByRegion&) = delete;
  ByRegion& operator=(const ByRegion&) = delete;

  const std::vector<Shard>& all() const { return all_; }

  void record(const std::vector<std::uint64_t>& checksums) const {
    for (std::size_t s = 0; s < all_.size(); ++s) {
      for (Piece* piece : all_[s]) {
        if (piece->checksum) piece->checksum = checksums[s];
      }
    }
  }

 private:
  std::vector<Piece*> pieces_;
  std::vector<Shard> all_;
};

/// A tensor of several bands, from its first being written to its last. Any thread may take any band.
struct Underway {
  Underway(std::vector<Piece*> pieces, DType dtype, const std::vector<Region>& parts, std::int64_t bands)
      : shards(std::move(pieces)), bands_left(bands) {
    for (const Shard& shard : shards.all()) {
      const Region& region = shard.front()->region;
      checksums.emplace_back(bytes_of(dtype, count(region)), shard.front()->checksum_kind);
      const auto holds_it = [&](const Region& part) { return intersect(part, region) == region; };
      fed_by.push_back(static_cast<std::size_t>(std::ranges::find_if(parts, holds_it) - parts.begin()));
    }
  }

  ByRegion shards;
  /// For each shard, the part whose bands fill it. Parts may overlap, and no byte is written twice.
  std::vector<std::size_t> fed_by;
  std::deque<Checksum> checksums;
  std::atomic<std::int64_t> bands_left;
  Verifier::Debts debts;
};

std::int64_t size_of(const StoredTensor& tensor) { return bytes_of(tensor.dtype, count(tensor.shape)); }

/// Every piece of a column cut takes a sliver of each band, so many such pieces call for a larger one.
/// Unless the storage gathers them, each sliver is a call, and the page cache takes a seventh less time for a double
/// one.
std::int64_t band_bytes_for(const StoredTensor& tensor, bool is_gathered) {
  if (size_of(tensor) <= least_band_bytes) return least_band_bytes;
  std::set<Ranges> columns;
  if (tensor.shape.size() > 1) {
    for (const Piece& piece : tensor.pieces) columns.insert(piece.region.back());
  }
  const std::int64_t bytes = std::max(std::ssize(columns) * least_write_bytes, least_band_bytes);
  return std::min(is_gathered ? bytes : 2 * bytes, max_band_bytes);
}

/// A few columns of many rows may be fetched with all that lies between them, so such a band has fewer bytes.
Bands bands_of_part(const StoredTensor& tensor, const Region& part, bool is_gathered) {
  const std::int64_t sparsity = (count(tensor.shape) / tensor.shape.front()) / (count(part) / count(part.front()));
  return {shape_of(part), tensor.dtype, std::max(band_bytes_for(tensor, is_gathered) / sparsity, least_write_bytes)};
}

class Writer {
 public:
  Writer(Checkpoint& output, const std::vector<std::shared_ptr<const Source>>& sources, const WriteOptions& options,
         Work& work)
      : output_(output),
        sources_(sources),
        options_(options),
        work_(work),
        scratch_(work.threads()),
        is_done_(sources.size()),
        report_{.remarks = std::vector<std::vector<std::string>>(sources.size())} {}

  WriteReport run() && {
    const Drafted drafted = what_is_drafted();
    sink_ = output_.folder.volume().draft_writer(drafted);
    const bool is_in_order = sink_ != nullptr;
    report_.is_gathered = is_in_order;
    if (!sink_) sink_ = std::make_unique<Sink>(output_, drafted);
    if (output_.tag) find_parts();
    if (!options_.journal.empty()) resume();
    if (options_.verifier != nullptr) options_.verifier->start_tallies();
    std::vector<std::size_t> order(sources_.size());
    std::iota(order.begin(), order.end(), 0);
    if (is_in_order) order = in_file_order(output_);
    passes_.reserve(order.size());
    bands_.reserve(order.size());
    for (const std::size_t t : order) add_passes(t);
    find_followers();
    const auto expect = [&](std::size_t at, const Region& band, ReadPlan& plan) {
      const Region* part = part_of(passes_[at]);
      const Source& source = *sources_[passes_[at].tensor];
      part == nullptr ? source.expect(band, plan) : source.expect(select(*part, band), plan);
    };
    const auto visit = [&](std::size_t at, const Region& band, std::size_t thread) {
      copy_band(passes_[at], band, thread);
      copy_followers(passes_[at], thread);
    };
    try {
      for_each_band(bands_, {"writing", expect, visit, is_in_order}, work_);
    } catch (const Cancelled&) {
      if (work_.is_preempted()) {
        // The storage must not be stopped again while it saves what it has.
        const CurrentWork none(nullptr);
        if (journal_) journal_->flush();
        sink_->suspend();
      }
      throw;
    }
    if (journal_) journal_->flush();
    sink_->finish();
    return std::move(report_);
  }

 private:
  struct Scratch {
    Buffer band;
    Buffer gathered;
    /// What reading the band has left open.
    Verifier::Debts debts;
    /// From a whole tensor to each of its shards. None for an empty one.
    ByLikeness<std::vector<std::optional<Runs>>> runs;
  };

  /// Through a tensor, or through one of its parts. It goes with the Bands of the same number.
  struct Pass {
    std::size_t tensor;
    std::size_t part;
    /// Of all the tensor's passes.
    std::int64_t bands;
  };

  /// What is computed with a tensor, and so is written by the thread that ends it, while the values are at hand.
  struct Followers {
    std::vector<std::pair<Pass, Bands>> passes;
    std::atomic<std::int64_t> bands_done = 0;
  };

  bool is_needed(const Piece& piece) const { return !output_.tag || options_.wanted[piece.file]; }

  std::vector<Piece*> needed_pieces(std::size_t t) const {
    std::vector<Piece*> pieces;
    pieces.reserve(output_.tensors[t].pieces.size());
    for (Piece& piece : output_.tensors[t].pieces) {
      if (is_needed(piece)) pieces.push_back(&piece);
    }
    return pieces;
  }

  void find_parts() {
    for (std::size_t t = 0; t < sources_.size(); ++t) {
      const StoredTensor& tensor = output_.tensors[t];
      if (!sources_[t]) continue;
      std::vector<Region> regions;
      for (const Piece* piece : needed_pieces(t)) regions.push_back(*piece->region);
      std::vector<Region> parts = united(std::move(regions));
      if (std::ranges::none_of(parts, [&](const Region& part) { return count(part) == count(tensor.shape); }))
        parts_.emplace(t, std::move(parts));
    }
  }

  /// Null for the whole tensor.
  const Region* part_of(const Pass& pass) const {
    const auto found = parts_.find(pass.tensor);
    return found == parts_.end() ? nullptr : &found->second[pass.part];
  }

  std::int64_t needed_bytes(std::size_t t) const {
    const auto found = parts_.find(t);
    if (found == parts_.end()) return size_of(output_.tensors[t]);
    std::int64_t elements = 0;
    for (const Region& part : found->second) elements += count(part);
    return bytes_of(output_.tensors[t].dtype, elements);
  }

  void add_passes(std::size_t t) {
    const StoredTensor& tensor = output_.tensors[t];
    const auto parts = parts_.find(t);
    if (!sources_[t] || tensor.pieces.empty() || is_done_[t] != 0) return;
    const std::size_t first = bands_.size();
    if (parts == parts_.end()) {
      const auto* joint = dynamic_cast<const JointSource*>(sources_[t].get());
      const std::int64_t step = joint == nullptr ? 1 : std::max<std::int64_t>(joint->step_bytes(), 1);
      bands_.emplace_back(tensor.shape, tensor.dtype,
                          ceil_divide(band_bytes_for(tensor, report_.is_gathered), step) * step);
    } else {
      for (const Region& part : parts->second) bands_.push_back(bands_of_part(tensor, part, report_.is_gathered));
    }
    std::int64_t bands = 0;
    for (std::size_t at = first; at < bands_.size(); ++at) bands += bands_[at].size();
    for (std::size_t at = first; at < bands_.size(); ++at) passes_.push_back({t, at - first, bands});
  }

  void find_followers() {
    const auto joint_of = [&](const Pass& pass) {
      return dynamic_cast<const JointSource*>(sources_[pass.tensor].get());
    };
    std::map<const void*, std::size_t> mains;
    for (const Pass& pass : passes_) {
      if (const JointSource* joint = joint_of(pass); joint != nullptr && joint->is_main() && pass.bands > 0)
        mains.emplace(joint->computation(), pass.tensor);
    }
    for (std::size_t at = 0; at < passes_.size() && !mains.empty(); ++at) {
      const JointSource* joint = joint_of(passes_[at]);
      if (joint == nullptr || joint->is_main() || !mains.contains(joint->computation())) continue;
      followers_[mains[joint->computation()]].passes.emplace_back(passes_[at],
                                                                  std::exchange(bands_[at], Bands({0}, DType::u8)));
    }
  }

  void copy_followers(const Pass& main, std::size_t thread) {
    const auto found = followers_.find(main.tensor);
    if (found == followers_.end() || ++found->second.bands_done < main.bands) return;
    for (const auto& [pass, bands] : found->second.passes) {
      for (std::int64_t b = 0; b < bands.size(); ++b) copy_band(pass, bands[b], thread);
    }
  }

  void copy_band(const Pass& pass, const Region& band, std::size_t thread) {
    const Region* part = part_of(pass);
    part == nullptr ? copy(pass, band, thread) : copy(pass, select(*part, band), thread);
  }

  void copy(const Pass& pass, const Region& band, std::size_t thread) {
    const auto values = scratch_[thread].band.take(bytes_of(output_.tensors[pass.tensor].dtype, count(band)));
    scratch_[thread].debts.clear();
    const Verifier::Tally tally(options_.verifier, scratch_[thread].debts);
    sources_[pass.tensor]->read(band, values);
    pass.bands == 1 ? write_whole(pass.tensor, band, values, thread) : write_band(pass, band, values, thread);
  }

  Drafted what_is_drafted() const {
    Drafted drafted{.folder = output_.folder.path(),
                    .journal = options_.journal,
                    .threads = work_.threads(),
                    .process = options_.process,
                    .sync = options_.sync};
    for (const StoredFile& file : output_.files) drafted.files.emplace_back(file.name, file.size_bytes);
    for (std::size_t t = 0; t < sources_.size(); ++t) {
      if (!sources_[t]) continue;
      for (const Piece& piece : output_.tensors[t].pieces) {
        if (options_.wanted[piece.file]) drafted.total_bytes += bytes_of(output_.tensors[t].dtype, count(piece.region));
      }
    }
    return drafted;
  }

  /// Takes over each tensor that the journal lists and whose bytes are as it says.
  void resume() {
    const auto by_tensor = Journal::read(*sink_);
    std::vector<std::size_t> listed;
    std::int64_t total_bytes = 0;
    for (std::size_t t = 0; t < sources_.size(); ++t) {
      total_bytes = checked_add(total_bytes, needed_bytes(t));
      if (sources_[t] && by_tensor.contains(t)) listed.push_back(t);
    }
    journal_.emplace(*sink_, std::min(total_bytes / 64, max_band_bytes));
    std::vector<DraftedPiece> unproven;
    parallel_for(listed.size(), work_.threads(), [&](std::size_t item, std::size_t /*thread*/) {
      is_done_[listed[item]] = may_be_in_files(listed[item], by_tensor.at(listed[item]), unproven);
    });
    for (const std::size_t t : read_back(output_, std::move(unproven), report_.is_gathered, work_)) is_done_[t] = 0;
    for (const std::size_t t : listed) {
      if (is_done_[t] == 0) continue;
      ByRegion(needed_pieces(t)).record(by_tensor.at(t).checksums);
      if (options_.verifier != nullptr) options_.verifier->take_over(by_tensor.at(t).debts);
      report_.remarks[t] = by_tensor.at(t).remarks;
      report_.resumed_bytes += needed_bytes(t);
    }
  }

  /// Adds to `unproven` the pieces for which the storage does not answer.
  bool may_be_in_files(std::size_t t, const Journal::Entry& entry, std::vector<DraftedPiece>& unproven) {
    const ByRegion shards(needed_pieces(t));
    if (entry.checksums.size() != shards.all().size()) return false;
    for (std::size_t s = 0; s < shards.all().size(); ++s) {
      for (const Piece* piece : shards.all()[s]) {
        if (!options_.wanted[piece->file]) continue;
        const std::int64_t size = bytes_of(output_.tensors[t].dtype, count(piece->region));
        if (const std::optional<bool> is_held = sink_->holds(piece->file, piece->offset_bytes, size)) {
          if (!*is_held) return false;
          continue;
        }
        const Range bytes{piece->offset_bytes, piece->offset_bytes + size};
        const std::lock_guard lock(mutex_);
        unproven.push_back({t, piece->file, {bytes, entry.checksums[s], piece->checksum_kind}});
      }
    }
    return true;
  }

  /// Writes what the runs take from the values to a shard, at `offset` in each of its pieces, and returns those bytes.
  std::span<const std::byte> put(const Shard& shard, DType dtype, const Runs& runs, std::int64_t offset,
                                 std::span<std::byte> values, std::size_t thread) {
    std::span<std::byte> bytes = elements_of(values, dtype, runs.from_span());
    if (!runs.is_single()) {
      const std::span<std::byte> gathered = scratch_[thread].gathered.take(bytes_of(dtype, runs.to_span().size()));
      runs.copy(dtype, bytes, gathered);
      bytes = gathered;
    }
    for (const Piece* piece : shard) {
      if (options_.wanted[piece->file]) sink_->write(thread, piece->file, piece->offset_bytes + offset, bytes);
    }
    return bytes;
  }

  void write_whole(std::size_t t, const Region& all, std::span<std::byte> values, std::size_t thread) {
    const ByRegion shards(needed_pieces(t));
    const auto find_runs = [&] {
      std::vector<std::optional<Runs>> runs;
      for (const Shard& shard : shards.all()) {
        const Region& region = shard.front()->region;
        runs.push_back(count(region) > 0 ? std::optional(Runs(region, all, region)) : std::nullopt);
      }
      return runs;
    };
    // With a tag, like tensors may be needed in different parts.
    const auto runs = output_.tag ? std::make_shared<const std::vector<std::optional<Runs>>>(find_runs())
                                  : scratch_[thread].runs.of(output_.tensors[t], find_runs);
    std::vector<std::uint64_t> checksums(shards.all().size());
    for (std::size_t s = 0; s < checksums.size(); ++s) {
      const Shard& shard = shards.all()[s];
      const std::optional<Runs>& own = (*runs)[s];
      const auto bytes =
          own ? put(shard, output_.tensors[t].dtype, *own, 0, values, thread) : std::span<const std::byte>();
      checksums[s] = checksum_of(bytes, shard.front()->checksum_kind);
    }
    finish(t, shards, std::move(checksums), scratch_[thread].debts);
  }

  void write_band(const Pass& pass, const Region& band, std::span<std::byte> values, std::size_t thread) {
    const std::size_t t = pass.tensor;
    const DType dtype = output_.tensors[t].dtype;
    std::unique_lock lock(mutex_);
    if (!underway_.contains(t))
      underway_.try_emplace(t, needed_pieces(t), dtype, parts_.contains(t) ? parts_.at(t) : std::vector<Region>(),
                            pass.bands);
    Underway& tensor = underway_.at(t);
    for (const std::uint64_t debt : scratch_[thread].debts) {
      if (tensor.debts.empty() || tensor.debts.back() != debt) tensor.debts.push_back(debt);
    }
    lock.unlock();
    for (std::size_t s = 0; s < tensor.shards.all().size(); ++s) {
      const Shard& shard = tensor.shards.all()[s];
      const Region& region = shard.front()->region;
      if (tensor.fed_by[s] != pass.part || !may_meet(region, band)) continue;
      const Region what = intersect(region, band);
      if (count(what) == 0) continue;
      const std::int64_t offset = bytes_of(dtype, Runs(what, what, region).to_span().begin);
      tensor.checksums[s].add(offset, put(shard, dtype, Runs(what, band, what), offset, values, thread));
    }
    if (--tensor.bands_left > 0) return;
    std::vector<std::uint64_t> checksums;
    for (const Checksum& checksum : tensor.checksums) checksums.push_back(checksum.value());
    finish(t, tensor.shards, std::move(checksums), std::move(tensor.debts));
    lock.lock();
    underway_.erase(t);
  }

  void finish(std::size_t t, const ByRegion& shards, std::vector<std::uint64_t> checksums, Verifier::Debts debts) {
    shards.record(checksums);
    report_.remarks[t] = sources_[t]->remarks();
    if (!journal_) return;
    if (options_.verifier != nullptr) debts = options_.verifier->unpaid(std::move(debts));
    journal_->add(t, needed_bytes(t), {std::move(checksums), std::move(debts), report_.remarks[t]});
  }

  Checkpoint& output_;
  const std::vector<std::shared_ptr<const Source>>& sources_;
  const WriteOptions& options_;
  Work& work_;
  std::unique_ptr<DraftWriter> sink_;
  std::optional<Journal> journal_;
  std::vector<Scratch> scratch_;
  /// For each tensor that is not needed whole, what is read of it.
  std::map<std::size_t, std::vector<Region>> parts_;
  std::vector<Pass> passes_;
  std::vector<Bands> bands_;
  /// By an earlier run. Not bools, which threads could not set side by side.
  std::vector<std::uint8_t> is_done_;
  /// By the tensor that they follow.
  std::map<std::size_t, Followers> followers_;
  std::mutex mutex_;
  std::map<std::size_t, Underway> underway_;
  WriteReport report_;
};

}  // namespace

WriteReport write_tensors(Checkpoint& output, const std::vector<std::shared_ptr<const Source>>& sources,
                          const WriteOptions& options, Work& work) {
  return Writer(output, sources, options, work).run();
}

}  // namespace shardwright
