#include "storage/connections.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "storage/local.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

/// The first failure of a job's storages. Any thread may call this.
class FirstFailure {
 public:
  void rethrow() const {
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
  }

  /// Returns `call()`. What it throws is a failure, unless `is_refusal()` says that the call was bound to be refused.
  template <class Call, class IsRefusal>
  auto watch(const Call& call, const IsRefusal& is_refusal) {
    rethrow();
    try {
      return call();
    } catch (const fs::filesystem_error&) {
      throw;  // The storage's answer is that the place may not be examined.
    } catch (...) {
      if (!is_refusal()) note(std::current_exception());
      throw;
    }
  }

  template <class Call>
  auto watch(const Call& call) {
    return watch(call, [] { return false; });
  }

  /// Gives it, and keeps no other.
  std::exception_ptr close() {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    return std::exchange(failure_, nullptr);
  }

 private:
  void note(std::exception_ptr failure) {
    const std::lock_guard lock(mutex_);
    if (!failure_ && !is_closed_) failure_ = std::move(failure);
  }

  mutable std::mutex mutex_;
  std::exception_ptr failure_;
  bool is_closed_ = false;
};

class WatchedFile final : public ReadableFile {
 public:
  WatchedFile(std::unique_ptr<ReadableFile> file, std::shared_ptr<FirstFailure> failure)
      : file_(std::move(file)), failure_(std::move(failure)) {}

  static const ReadableFile& inside(const ReadableFile& file) { return *static_cast<const WatchedFile&>(file).file_; }

  std::int64_t size() const override { return file_->size(); }

  void read_ranges(std::span<const ByteRange> ranges) const override {
    const auto is_outside = [&](const ByteRange& range) {
      return range.offset_bytes < 0 || range.offset_bytes > size() - std::ssize(range.out);
    };
    failure_->watch([&] { file_->read_ranges(ranges); }, [&] { return std::ranges::any_of(ranges, is_outside); });
  }

 private:
  std::unique_ptr<ReadableFile> file_;
  std::shared_ptr<FirstFailure> failure_;
};

class WatchedQueue final : public ReadQueue {
 public:
  WatchedQueue(std::unique_ptr<ReadQueue> queue, std::shared_ptr<FirstFailure> failure)
      : queue_(std::move(queue)), failure_(std::move(failure)) {}

  ReadLimits limits() const override { return queue_->limits(); }
  bool serves(const ReadableFile& file) const override { return queue_->serves(WatchedFile::inside(file)); }

  void start(const ReadableFile& file, const ByteRange& range) override {
    failure_->watch([&] { queue_->start(WatchedFile::inside(file), range); });
  }

  void finish_oldest() override {
    failure_->watch([&] { queue_->finish_oldest(); });
  }

 private:
  std::unique_ptr<ReadQueue> queue_;
  std::shared_ptr<FirstFailure> failure_;
};

/// It must pass on every method of Volume.
class WatchedVolume final : public Volume {
 public:
  WatchedVolume(std::shared_ptr<const Volume> volume, std::shared_ptr<FirstFailure> failure)
      : volume_(std::move(volume)), failure_(std::move(failure)) {}

  FileStatus status(const fs::path& path) const override {
    return failure_->watch([&] { return volume_->status(path); });
  }

  FileIdentity identity(const fs::path& file) const override {
    return failure_->watch([&] { return volume_->identity(file); });
  }

  std::vector<std::string> list(const fs::path& folder) const override {
    return failure_->watch([&] { return volume_->list(folder); },
                           [&] { return status(folder).kind != FileStatus::Kind::folder; });
  }

  std::unique_ptr<ReadableFile> open(const fs::path& file) const override {
    auto opened = failure_->watch([&] { return volume_->open(file); },
                                  [&] { return status(file).kind != FileStatus::Kind::file; });
    return opened ? std::make_unique<WatchedFile>(std::move(opened), failure_) : nullptr;
  }

  std::unique_ptr<ReadQueue> read_queue(std::int64_t total_bytes) const override {
    auto queue = volume_->read_queue(total_bytes);
    return queue ? std::make_unique<WatchedQueue>(std::move(queue), failure_) : nullptr;
  }

  std::size_t parallel_reads() const override { return volume_->parallel_reads(); }

  bool was_written_as(const fs::path& file, const std::string& name) const override {
    return failure_->watch([&] { return volume_->was_written_as(file, name); });
  }

  std::unique_ptr<OutputDraft> draft(const fs::path& target, const DraftOptions& options) const override {
    return volume_->draft(target, options);
  }

  std::unique_ptr<WritableFile> open_drafted(const fs::path& file) const override {
    return volume_->open_drafted(file);
  }

  std::unique_ptr<DraftWriter> draft_writer(const Drafted& drafted) const override {
    return volume_->draft_writer(drafted);
  }

 private:
  std::shared_ptr<const Volume> volume_;
  std::shared_ptr<FirstFailure> failure_;
};

struct Connections {
  std::map<std::pair<const Storage*, fs::path>, std::shared_ptr<const Volume>> volumes;
  std::shared_ptr<FirstFailure> failure = std::make_shared<FirstFailure>();
};

// Plugins call typed_location() too, and have only the registry, which belongs to no one job.
thread_local Connections* connections_of_thread = nullptr;

}  // namespace

void with_connections(const std::function<void()>& job) {
  Connections own;
  Connections* const outer = std::exchange(connections_of_thread, &own);
  std::exception_ptr thrown;
  try {
    job();
  } catch (...) {
    thrown = std::current_exception();
  }
  connections_of_thread = outer;
  if (const std::exception_ptr failure = own.failure->close()) std::rethrow_exception(failure);
  if (thrown) std::rethrow_exception(thrown);
}

std::shared_ptr<const Volume> connection_to(const Storage& storage, const fs::path& path) {
  Connections* const job = connections_of_thread;
  if (job == nullptr) return storage.connect(path);
  std::shared_ptr<const Volume>& volume = job->volumes[{&storage, path / ""}];
  if (volume) return volume;
  volume = job->failure->watch([&] { return storage.connect(path); });
  if (volume && volume.get() != &local_volume()) volume = std::make_shared<WatchedVolume>(volume, job->failure);
  return volume;
}

void require_no_storage_failure() {
  if (connections_of_thread != nullptr) connections_of_thread->failure->rethrow();
}

}  // namespace shardwright
