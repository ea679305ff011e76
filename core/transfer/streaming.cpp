#include "transfer/streaming.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <shardwright/checked.hpp>

#include "storage/page_cache.hpp"
#include "transfer/read_plan.hpp"
#include "transfer/unions.hpp"

namespace shardwright {
namespace {

/// Each thread holds at least one batch, so more would only add memory.
constexpr std::size_t max_fetching_threads = 16;
constexpr std::int64_t least_batch_bytes = 2 << 20;
constexpr std::int64_t max_batch_bytes = 16 << 20;
constexpr std::int64_t batches_per_thread = 4;
/// Every thread may be scanning.
constexpr std::int64_t scan_ahead_bytes = 24 << 20;

/// All the tensors' bands, numbered through.
class BandList {
 public:
  explicit BandList(const std::vector<Bands>& tensors) : tensors_(tensors) {
    for (const Bands& bands : tensors) {
      firsts_.push_back(firsts_.back() + static_cast<std::size_t>(bands.size()));
      total_bytes_ = checked_add(total_bytes_, bands.total_bytes());
    }
  }

  struct Band {
    std::size_t tensor;
    Region region;
    std::int64_t size_bytes;
  };

  std::size_t size() const { return firsts_.back(); }
  std::int64_t total_bytes() const { return total_bytes_; }

  Band operator[](std::size_t item) const {
    const auto tensor = static_cast<std::size_t>(std::ranges::upper_bound(firsts_, item) - firsts_.begin() - 1);
    Region region = tensors_[tensor][static_cast<std::int64_t>(item - firsts_[tensor])];
    const std::int64_t size_bytes = bytes_of(tensors_[tensor].dtype(), count(region));
    return {tensor, std::move(region), size_bytes};
  }

 private:
  const std::vector<Bands>& tensors_;
  std::vector<std::size_t> firsts_{0};
  std::int64_t total_bytes_ = 0;
};

std::unique_ptr<ReadQueue> queue_for(const SourceFiles& files, std::int64_t total_bytes) {
  return files.size() == 0 ? nullptr : files.path(0).volume().read_queue(total_bytes);
}

Fetching survey(const std::vector<Bands>& tensors, const BandWork& what, std::int64_t total_bytes) {
  ReadPlan plan;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    if (tensors[t].size() > 0) what.expect(t, tensors[t][0], plan);
  }
  Fetching fetching;
  for (const SourceFiles* files : plan.surveyed()) {
    // Only an output that leaves the page cache alone is filled in order. Other jobs use the cache while they fit in
    // it.
    if (files->size() > 0 && files->path(0).is_local() && !should_bypass_cache(total_bytes, what.is_in_order)) continue;
    const auto queue = queue_for(*files, total_bytes);
    if (!queue) continue;
    std::vector<bool> is_fetched;
    for (std::size_t f = 0; f < files->size(); ++f) is_fetched.push_back(queue->serves(*files->open(f)));
    if (std::ranges::count(is_fetched, true) > 0) fetching[files] = {queue->limits(), std::move(is_fetched)};
  }
  return fetching;
}

/// Threads take batches of bands from one cursor. Each starts the reads of several, and works on its oldest.
class Pipeline {
 public:
  Pipeline(const BandList& bands, const BandWork& what, Fetching fetching, Work& work)
      : bands_(bands),
        what_(what),
        fetching_(std::move(fetching)),
        work_(work),
        threads_(std::min(work.threads(), max_fetching_threads)) {
    for (const auto& entry : fetching_) window_bytes_ = std::max(window_bytes_, entry.second.limits.ahead_bytes);
    window_bytes_ = std::min(window_bytes_, what.most_ahead_bytes);
    const auto threads = static_cast<std::int64_t>(threads_);
    batch_bytes_ = std::clamp(window_bytes_ / threads / batches_per_thread, least_batch_bytes, max_batch_bytes);
    share_bytes_ = window_bytes_ / threads;
    window_bytes_ = std::max(window_bytes_, threads * max_batch_bytes / 4);
  }

  void run() {
    parallel_for(threads_, threads_, [&](std::size_t /*item*/, std::size_t thread) {
      try {
        work_through(thread);
      } catch (...) {
        const std::lock_guard lock(mutex_);
        has_failed_ = true;
        has_room_.notify_all();
        throw;
      }
    });
  }

 private:
  struct Batch {
    ReadPlan plan;
    std::vector<BandList::Band> bands{};
    /// What it counts for against the window.
    std::int64_t weight_bytes = 0;
    IoBuffer buffer{};
  };

  void work_through(std::size_t thread) {
    std::deque<Batch> started;
    std::vector<IoBuffer> spare;
    std::int64_t held_bytes = 0;
    // Declared last, since they write into the batches until they are destroyed.
    ReadQueues queues;
    for (const auto& entry : fetching_) {
      queues[entry.first] = queue_for(*entry.first, bands_.total_bytes());
      if (!queues[entry.first])
        throw Error("cannot read " + entry.first->path(0).string(), {.cause = "its storage gave no further queue"});
    }
    while (!has_failed_) {
      while (started.empty() || held_bytes < share_bytes_) {
        std::optional<Batch> next = take(started.empty());
        if (!next) break;
        Batch& batch = started.emplace_back(std::move(*next));
        if (!spare.empty()) {
          batch.buffer = std::move(spare.back());
          spare.pop_back();
        }
        held_bytes += batch.weight_bytes;
        batch.plan.start(queues, batch.buffer);
      }
      if (started.empty()) return;
      Batch& oldest = started.front();
      oldest.plan.wait(queues);
      visit(oldest, thread);
      held_bytes -= oldest.weight_bytes;
      if (oldest.plan.size_bytes() <= 2 * batch_bytes_) spare.push_back(std::move(oldest.buffer));
      const std::int64_t freed_bytes = oldest.weight_bytes;
      started.pop_front();
      const std::lock_guard lock(mutex_);
      taken_bytes_ -= freed_bytes;
      has_room_.notify_all();
    }
  }

  void visit(const Batch& batch, std::size_t thread) const {
    const ReadPlan::Use use(batch.plan);
    for (const BandList::Band& band : batch.bands) {
      if (has_failed_) return;
      what_.visit(band.tensor, band.region, thread);
      work_.advance(what_.task.empty() ? 0 : band.size_bytes);
    }
  }

  std::optional<Batch> take(bool may_wait) {
    std::unique_lock lock(mutex_);
    const auto is_over = [&] { return has_failed_ || next_ == bands_.size(); };
    if (may_wait) has_room_.wait(lock, [&] { return is_over() || taken_bytes_ < window_bytes_; });
    if (is_over() || taken_bytes_ >= window_bytes_) return std::nullopt;
    Batch batch{ReadPlan(fetching_)};
    std::int64_t bands_bytes = 0;
    while (next_ < bands_.size() && std::max(bands_bytes, batch.plan.size_bytes()) < batch_bytes_) {
      const BandList::Band& band = batch.bands.emplace_back(bands_[next_++]);
      if (!fetching_.empty()) what_.expect(band.tensor, band.region, batch.plan);
      bands_bytes += band.size_bytes;
    }
    batch.plan.join();
    // The bands of a transposed tensor all need the same bytes, which are fetched once for them.
    while (next_ < bands_.size() && batch.plan.size_bytes() > 0) {
      BandList::Band band = bands_[next_];
      ReadPlan further(fetching_);
      what_.expect(band.tensor, band.region, further);
      if (!batch.plan.covers(further)) break;
      batch.bands.push_back(std::move(band));
      ++next_;
    }
    batch.weight_bytes = std::max(bands_bytes, batch.plan.size_bytes());
    taken_bytes_ += batch.weight_bytes;
    return batch;
  }

  const BandList& bands_;
  const BandWork& what_;
  Fetching fetching_;
  Work& work_;
  std::size_t threads_;
  /// What all threads may hold, what one may, and one batch.
  std::int64_t window_bytes_ = 0;
  std::int64_t share_bytes_ = 0;
  std::int64_t batch_bytes_ = 0;
  std::mutex mutex_;
  std::condition_variable has_room_;
  std::size_t next_ = 0;
  std::int64_t taken_bytes_ = 0;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace

void for_each_band(const std::vector<Bands>& tensors, const BandWork& what, Work& work) {
  const BandList bands(tensors);
  if (!what.task.empty()) work.begin(what.task, bands.total_bytes());
  Fetching fetching = survey(tensors, what, bands.total_bytes());
  if (what.is_in_order || !fetching.empty()) return Pipeline(bands, what, std::move(fetching), work).run();
  parallel_for(bands.size(), work.threads(), [&](std::size_t item, std::size_t thread) {
    const BandList::Band band = bands[item];
    what.visit(band.tensor, band.region, thread);
    work.advance(what.task.empty() ? 0 : band.size_bytes);
  });
}

bool is_fetched(const std::function<void(ReadPlan&)>& expect) {
  const ReadPlan* fetched = ReadPlan::in_use();
  if (fetched == nullptr) return false;
  ReadPlan wanted = fetched->another();
  expect(wanted);
  return fetched->covers(wanted);
}

RegionPart part_at(const Region& region, DType dtype, const Region& band) {
  std::int64_t first = 0;
  for (std::size_t d = 0; d < band.size(); ++d) first = first * count(region[d]) + band[d].front().begin;
  return {select(region, band), {bytes_of(dtype, first), bytes_of(dtype, first + count(band))}};
}

void scan_region(const Region& region, DType dtype, const std::function<void(const Region&, ReadPlan&)>& expect,
                 const std::function<void(const RegionPart&)>& visit) {
  const Bands bands(shape_of(region), dtype);
  if (is_fetched([&](ReadPlan& plan) { expect(region, plan); })) {
    for (std::int64_t b = 0; b < bands.size(); ++b) visit(part_at(region, dtype, bands[b]));
    return;
  }
  const Callbacks none;
  Work alone(1, none);
  for_each_band({bands},
                {.task = {},
                 .expect = [&](std::size_t /*tensor*/, const Region& band,
                               ReadPlan& plan) { expect(part_at(region, dtype, band).region, plan); },
                 .visit = [&](std::size_t /*tensor*/, const Region& band,
                              std::size_t /*thread*/) { visit(part_at(region, dtype, band)); },
                 .most_ahead_bytes = scan_ahead_bytes},
                alone);
}

}  // namespace shardwright
