// Threads for short pieces of work. A forward pass has hundreds, each too brief to start threads for.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shardwright {

class ThreadPool {
 public:
  /// The caller counts as one of `threads`.
  explicit ThreadPool(std::size_t threads);
  ~ThreadPool();

  std::int64_t threads() const { return std::ssize(workers_) + 1; }

  /// Calls `work` for each number below `items`, and rethrows the lowest one's exception. `work` may call this again.
  void run(std::int64_t items, const std::function<void(std::int64_t)>& work);

 private:
  struct Loop {
    const std::function<void(std::int64_t)>& work;
    std::int64_t items;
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
