#include "storage/direct_reads.hpp"

#include <algorithm>
#include <deque>
#include <optional>
#include <shardwright/checked.hpp>

#include "base/file.hpp"
#include "storage/direct_files.hpp"
#include "storage/page_cache.hpp"
#include "storage/ring.hpp"

namespace shardwright {
namespace {

constexpr ReadLimits direct_limits{
    .request_bytes = 4 << 20, .hole_bytes = 64 << 10, .ahead_bytes = 12 << 20, .alignment_bytes = 4096};

class DirectReads final : public ReadQueue {
 public:
  ReadLimits limits() const override { return direct_limits; }

  bool serves(const ReadableFile& file) const override {
    const auto& local = dynamic_cast<const File&>(file);
    return ring_ && !is_mostly_cached(local) &&
           files_.open(local.path()).alignment_bytes == direct_limits.alignment_bytes;
  }

  void start(const ReadableFile& file, const ByteRange& range) override {
    if (ring_ && ring_->is_full()) collect();
    const std::int64_t unit = direct_limits.alignment_bytes;
    const auto whole_bytes = static_cast<std::size_t>(ceil_divide(std::ssize(range.out), unit) * unit);
    Read& read = reads_.emplace_back(
        Read{dynamic_cast<const File&>(file).path().native(), range, {range.out.data(), whole_bytes}});
    const int descriptor = !ring_ || is_refused_ ? -1 : files_.open(read.path).descriptor;
    if (descriptor < 0 || !ring_->start(Ring::Action::read, descriptor, range.offset_bytes, {&read.memory, 1}, &read))
      read.result = 0;
  }

  void finish_oldest() override {
    while (!reads_.front().result) collect();
    const Read read = std::move(reads_.front());
    reads_.pop_front();
    const int result = *read.result;
    if (is_disk_failure(-result))
      throw std::filesystem::filesystem_error("cannot read", read.path, {-result, std::generic_category()});
    if (result < 0 && is_refusal(-result)) is_refused_ = true;
    // An ordinary read brings what is missing, or says why it cannot.
    if (const int got = std::max(result, 0); got < std::ssize(read.range.out))
      File(read.path, File::Mode::read).read(read.range.offset_bytes + got, read.range.out.subspan(got));
  }

 private:
  struct Read {
    std::string path;
    ByteRange range;
    iovec memory;
    std::optional<int> result{};
  };

  void collect() {
    const Ring::Completion done = ring_->wait();
    static_cast<Read*>(done.tag)->result = done.result;
  }

  /// Up to 16 threads have a queue for each of two checkpoints.
  mutable DirectFiles files_{DirectFiles::Use::read, 128};
  std::deque<Read> reads_;
  bool is_refused_ = false;
  /// Last, so that it waits while the reads are still there. A limit on locked memory may leave some threads without.
  std::unique_ptr<Ring> ring_ = Ring::make();
};

}  // namespace

std::unique_ptr<ReadQueue> make_direct_reads() { return std::make_unique<DirectReads>(); }

}  // namespace shardwright
