#include "base/thread_pool.hpp"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <shardwright/work.hpp>

namespace shardwright {
namespace {

/// Waking a sleeping thread takes longer than most ops, so an idle one watches for this long first.
constexpr std::chrono::microseconds patience{2000};
constexpr std::size_t always_granted = 16;

/// As many of `wanted` threads as leave most of a limited address space to the work itself. At least one.
std::size_t affordable_threads(std::size_t wanted) {
  // A stack of 8 MiB and a malloc arena of 64 MiB each, in a quarter of the space. A thread that finds no room even for
  // its own variables ends the program.
  constexpr rlim_t share_bytes = 4 * (rlim_t{72} << 20);
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0)
      wanted = std::min<rlim_t>(wanted, limit.rlim_cur / share_bytes);
  }
  return std::max<std::size_t>(1, wanted);
}

}  // namespace

std::size_t available_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return static_cast<std::size_t>(CPU_COUNT(&cores));
  return std::max(1U, std::thread::hardware_concurrency());
}

ThreadPool::ThreadPool(std::size_t threads, Load load) {
  if (load == Load::computing) threads = std::min(threads, std::max(available_cores(), always_granted));
  threads = affordable_threads(threads);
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
  Loop loop{work, items, current_work()};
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
      const CurrentWork current(loop.callers);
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
