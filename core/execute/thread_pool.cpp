#include "execute/thread_pool.hpp"

#include <algorithm>
#include <chrono>

#include "base/parallel.hpp"

namespace shardwright {
namespace {

/// Waking a sleeping thread takes longer than most ops, so an idle one watches for this long first.
constexpr std::chrono::microseconds patience{2000};
constexpr std::size_t always_granted = 16;

}  // namespace

ThreadPool::ThreadPool(std::size_t threads) {
  // Ranks never wait for each other on a thread, so more threads than cores would only take turns.
  threads = affordable_threads(std::min(threads, std::max(available_cores(), always_granted)));
  try {
    while (workers_.size() + 1 < threads)
      workers_.emplace_back([this] { work_until([this] { return stopping_; }, nullptr); });
  } catch (const std::exception&) {
    // Fewer threads do the same work.
  }
}

ThreadPool::~ThreadPool() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  announce();
}

void ThreadPool::announce() {
  ++news_;
  news_.notify_all();
}

void ThreadPool::run(std::int64_t items, const std::function<void(std::int64_t)>& work) {
  if (items <= 1 || workers_.empty()) {
    for (std::int64_t item = 0; item < items; ++item) work(item);
    return;
  }
  Loop loop{work, items};
  {
    const std::lock_guard lock(mutex_);
    open_.push_back(&loop);
    announce();
  }
  work_until([&] { return loop.unfinished == 0; }, &loop);
  if (loop.failure) std::rethrow_exception(loop.failure);
}

void ThreadPool::work_until(const std::function<bool()>& done, const Loop* own) {
  std::unique_lock lock(mutex_);
  while (!done()) {
    // A thread that waits for its own loop takes up no other, which might be a whole rank's work.
    const auto chosen = own == nullptr ? open_.begin() : std::ranges::find(open_, own);
    if (chosen == open_.end()) {
      const std::uint32_t seen = news_;
      lock.unlock();
      const auto until = std::chrono::steady_clock::now() + patience;
      while (news_ == seen && std::chrono::steady_clock::now() < until) std::this_thread::yield();
      news_.wait(seen);
      lock.lock();
      continue;
    }
    Loop& loop = **chosen;
    const std::int64_t item = loop.next++;
    if (loop.next == loop.items) open_.erase(chosen);
    const bool is_needed = !loop.failure;
    std::exception_ptr failure;
    lock.unlock();
    try {
      if (is_needed) loop.work(item);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    if (failure && item < loop.failed_item) {
      loop.failure = std::move(failure);
      loop.failed_item = item;
    }
    if (--loop.unfinished == 0) announce();
  }
}

}  // namespace shardwright
