// What long work needs from its caller: threads, somewhere to report, and word to stop.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <shardwright/error.hpp>
#include <shardwright/job.hpp>
#include <string>

namespace shardwright {

/// Any thread may call this; the callbacks are entered by one at a time.
class Work {
 public:
  Work(std::size_t threads, const Callbacks& callbacks) : threads_(threads), callbacks_(callbacks) {}

  std::size_t threads() const { return threads_; }

  const Callbacks& callbacks() const { return callbacks_; }

  void note(const std::string& text) {
    const std::lock_guard lock(mutex_);
    if (callbacks_.note) callbacks_.note(text);
  }

  void begin(std::string task, std::int64_t total_bytes) {
    task_ = std::move(task);
    total_bytes_ = total_bytes;
    done_bytes_ = 0;
    advance(0);
  }

  /// Reports progress, then throws Cancelled if the caller wants to stop.
  void advance(std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    done_bytes_ += bytes;
    if (callbacks_.progress && total_bytes_ > 0) callbacks_.progress(task_, done_bytes_, total_bytes_);
    if ((callbacks_.cancelled && callbacks_.cancelled()) || (callbacks_.preempted && callbacks_.preempted()))
      throw Cancelled();
  }

  /// Whether the caller wants to stop, and to go on later.
  bool is_preempted() {
    const std::lock_guard lock(mutex_);
    return callbacks_.preempted && callbacks_.preempted();
  }

 private:
  std::size_t threads_;
  const Callbacks& callbacks_;
  std::mutex mutex_;
  std::string task_;
  std::int64_t total_bytes_ = 0;
  std::int64_t done_bytes_ = 0;
};

/// While one lives, the work is current_work() on this thread, and on those that parallel_for() gives its items to.
class SHARDWRIGHT_API CurrentWork {
 public:
  explicit CurrentWork(Work* work);
  ~CurrentWork();
  CurrentWork(const CurrentWork&) = delete;
  CurrentWork& operator=(const CurrentWork&) = delete;

 private:
  Work* outer_;
};

/// What the calling thread works for, or null. A storage that waits calls its advance(0), so that a job can be stopped.
SHARDWRIGHT_API Work* current_work();

/// Calls `work(item, thread)` for each item below `items`, on up to `threads` threads, the caller's among them.
/// Each thread works through its own stretch of the list in order, and takes half of another's when done.
/// So reads stay sequential, and threads seldom meet in one file. The first exception stops all and is rethrown.
SHARDWRIGHT_API void parallel_for(std::size_t items, std::size_t threads,
                                  const std::function<void(std::size_t, std::size_t)>& work);

}  // namespace shardwright
