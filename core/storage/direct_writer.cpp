// Only a block that this process has filled is written directly. The rest, around headers and other processes' tensors,
// goes through the cache, which changes no neighbouring byte. That happens while no direct write is in flight, since
// the kernel does not keep the two coherent.
#include "storage/direct_writer.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <list>
#include <mutex>

#include "base/machine.hpp"
#include "storage/direct_files.hpp"
#include "storage/journal.hpp"
#include "storage/ring.hpp"
#include "storage/write_blocks.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t least_gathered_bytes = 1 << 20;
constexpr std::int64_t usual_gathered_bytes = 18 << 20;
constexpr std::int64_t max_gathered_bytes = 48 << 20;
constexpr std::int64_t gathered_bytes_per_thread = 3 << 20;
/// Each hole in a file sends up to a block through the cache.
constexpr std::int64_t max_block_bytes = 32 << 10;
constexpr std::int64_t max_request_bytes = 2 << 20;
/// Two runs that are joined then have no more parts than one request may.
constexpr std::int64_t max_request_blocks = UIO_MAXIOV / 2;
/// Shorter runs are left to the cache, which joins them later.
constexpr std::int64_t least_request_bytes = 32 << 10;
constexpr std::int64_t cached_bytes_per_sync = 8 << 20;
/// Of the descriptors that the process may have.
constexpr std::size_t one_descriptor_in = 8;

class DirectWriter final : public DraftWriter {
 public:
  DirectWriter(const Drafted& drafted, std::unique_ptr<Ring> ring, std::int64_t block_bytes, std::int64_t blocks)
      : sync_(drafted.sync),
        journal_(drafted.journal, drafted.process),
        blocks_(block_bytes, blocks),
        request_bytes_(std::min(max_request_bytes, std::min(blocks / 8, max_request_blocks) * block_bytes)),
        unsynced_bytes_(drafted.files.size()),
        ring_(std::move(ring)) {
    for (const auto& file : drafted.files) paths_.push_back(drafted.folder / file.first);
  }

  void write(std::size_t /*thread*/, std::size_t file, std::int64_t offset_bytes,
             std::span<const std::byte> bytes) override {
    std::unique_lock lock(mutex_);
    try {
      while (!bytes.empty()) {
        if (failure_) std::rethrow_exception(failure_);
        const std::span<std::byte> room = blocks_.claim({file, offset_bytes});
        if (room.empty()) {
          make_room();
          continue;
        }
        const std::int64_t size = std::min(std::ssize(room), std::ssize(bytes));
        lock.unlock();
        std::memcpy(room.data(), bytes.data(), size);
        lock.lock();
        send(blocks_.commit({file, offset_bytes}, size, request_bytes_));
        offset_bytes += size;
        bytes = bytes.subspan(size);
      }
    } catch (...) {
      // Blocks may be lost with it, for which the other threads would wait.
      failure_ = std::current_exception();
      throw;
    }
  }

  void finish() override {
    if (failure_) std::rethrow_exception(failure_);
    while (send(blocks_.take_longest(1))) {
    }
    write_through_cache(blocks_.take_begun());
    files_.close_all();
  }

  void record(std::string_view lines) override { journal_.record(lines); }
  std::string recorded() const override { return journal_.recorded(); }

 private:
  using Run = WriteBlocks::Run;

  struct Request {
    Run run;
    std::vector<iovec> memory{};
  };

  /// Takes one step towards a free block. About a third of the blocks are to be on their way to the disk.
  void make_room() {
    const bool is_held = blocks_.begun_share() + blocks_.full_share() > 2.0 / 3;
    if (!is_held && !ring_->is_idle()) return collect();
    if (!unsent_.empty()) return write_through_cache({});
    if (blocks_.begun_share() > blocks_.full_share()) return write_through_cache(blocks_.take_begun());
    if (send(blocks_.take_longest(least_request_bytes))) return;
    for (Run run; (run = blocks_.take_longest(1)).size_bytes > 0;) unsent_.push_back(std::move(run));
  }

  /// Returns false for an empty run.
  bool send(Run run) {
    if (run.size_bytes == 0) return false;
    if (ring_->is_full()) collect();
    const auto file = is_refused_ ? DirectFiles::Opened() : files_.open(paths_[run.place.first]);
    Request& request = requests_.emplace_back(Request{std::move(run)});
    for (const std::span<std::byte> part : request.run.parts) {
      iovec* last = request.memory.empty() ? nullptr : &request.memory.back();
      if (last != nullptr && static_cast<std::byte*>(last->iov_base) + last->iov_len == part.data()) {
        last->iov_len += part.size();
      } else {
        request.memory.push_back({part.data(), part.size()});
      }
    }
    if (file.descriptor < 0 || blocks_.block_bytes() % file.alignment_bytes != 0 ||
        !ring_->start(Ring::Action::write, file.descriptor, request.run.place.second, request.memory, &request)) {
      unsent_.push_back(std::move(request.run));
      requests_.pop_back();
    }
    return true;
  }

  void collect() {
    const Ring::Completion done = ring_->wait();
    const auto request = std::ranges::find(requests_, done.tag, [](Request& one) -> void* { return &one; });
    Run run = std::move(request->run);
    requests_.erase(request);
    if (done.result == run.size_bytes) return blocks_.release(run);
    errno = -done.result;
    if (is_disk_failure(-done.result)) fail_with_errno("write", paths_[run.place.first]);
    if (done.result < 0 && is_refusal(-done.result)) is_refused_ = true;
    // After a short write too: an ordinary one does the rest, or says why it cannot.
    unsent_.push_back(std::move(run));
  }

  /// Waits for the ring, and then writes the unsent runs and these.
  void write_through_cache(std::vector<Run> runs) {
    while (!ring_->is_idle()) collect();
    for (Run& run : unsent_) {
      blocks_.release(run);
      runs.push_back(std::move(run));
    }
    unsent_.clear();
    std::ranges::sort(runs, {}, &Run::place);
    for (auto run = runs.begin(); run != runs.end();) {
      const std::size_t f = run->place.first;
      File file(paths_[f], File::Mode::write);
      for (; run != runs.end() && run->place.first == f; ++run) {
        std::int64_t offset = run->place.second;
        for (const std::span<std::byte> part : run->parts) {
          file.write(offset, part);
          offset += std::ssize(part);
        }
        unsynced_bytes_[f] += run->size_bytes;
      }
      file.flush();
      if (sync_ && unsynced_bytes_[f] >= cached_bytes_per_sync) {
        unsynced_bytes_[f] = 0;
        file.start_sync();
      }
    }
  }

  bool sync_;
  JournalFolder journal_;
  std::vector<std::filesystem::path> paths_;
  /// Held for all but copying, also while waiting for the disk: the other threads would have to wait as well.
  std::mutex mutex_;
  WriteBlocks blocks_;
  std::int64_t request_bytes_;
  DirectFiles files_{DirectFiles::Use::write, one_descriptor_in};
  std::list<Request> requests_;
  /// Full blocks that are to go through the cache.
  std::vector<Run> unsent_;
  std::vector<std::int64_t> unsynced_bytes_;
  bool is_refused_ = false;
  std::exception_ptr failure_;
  /// Last, so that it waits while the requests and their blocks are still there.
  std::unique_ptr<Ring> ring_;
};

/// 0 if the draft's files cannot be written directly.
std::int64_t alignment_in(const Drafted& drafted) {
  for (const auto& file : drafted.files) {
    const std::filesystem::path path = drafted.folder / file.first;
    if (std::filesystem::exists(path))
      return DirectFiles(DirectFiles::Use::write, one_descriptor_in).open(path).alignment_bytes;
  }
  return 0;
}

}  // namespace

std::unique_ptr<DraftWriter> make_direct_writer(const Drafted& drafted) {
  const std::int64_t alignment_bytes = alignment_in(drafted);
  auto ring = alignment_bytes > 0 ? Ring::make() : nullptr;
  if (!ring) return nullptr;
  const auto threads = static_cast<std::int64_t>(drafted.threads);
  const std::int64_t wanted = std::clamp(threads * gathered_bytes_per_thread, usual_gathered_bytes, max_gathered_bytes);
  const std::int64_t memory_bytes = std::max(least_gathered_bytes, std::min(wanted, total_memory_bytes() / 16));
  // Every file has a begun block or two at any time, and those must leave room for the full ones.
  const auto share = static_cast<std::int64_t>(std::bit_floor(memory_bytes / 4 / drafted.files.size()));
  const std::int64_t block_bytes = std::max(alignment_bytes, std::min(share, max_block_bytes));
  // A thread claims one block at a time. With four for each, those that hold the most are never all claimed.
  const std::int64_t blocks = std::max(memory_bytes / block_bytes, 4 * threads);
  return std::make_unique<DirectWriter>(drafted, std::move(ring), block_bytes, blocks);
}

}  // namespace shardwright
