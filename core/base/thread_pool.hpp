// The only place where threads start. A forward pass has hundreds of pieces of work, each too brief to start them for.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shardwright {

class Work;

/// The cores that this process may use.
std::size_t available_cores();

class ThreadPool {
 public:
  /// Work that waits for a disk gains from more threads than cores. Work that only computes does not.
  enum class Load : std::uint8_t { computing, waiting };

  /// The caller counts as one of `threads`. There are fewer if the address space is limited (`ulimit -v`).
  explicit ThreadPool(std::size_t threads, Load load = Load::computing);
  ~ThreadPool();

  std::int64_t threads() const { return std::ssize(workers_) + 1; }

  /// Calls `work` for each number below `items`, and rethrows the lowest one's exception. `work` may call this again.
  void run(std::int64_t items, const std::function<void(std::int64_t)>& work);

 private:
  struct Loop {
    const std::function<void(std::int64_t)>& work;
    std::int64_t items;
    /// The current work of the thread that runs the loop.
    Work* callers;
    std::int64_t next = 0;
    std::int64_t unfinished = items;
    std::int64_t failed_item = items;
    std::exception_ptr failure{};
  };

  void work_until(const std::function<bool()>& done, const Loop* own);
  void announce();

  std::mutex mutex_;
  std::vector<Loop*> open_;
  bool stopping_ = false;
  /// Goes up whenever there is new work, or a loop ends.
  std::atomic<std::uint32_t> news_ = 0;
  std::vector<std::jthread> workers_;
};

}  // namespace shardwright
