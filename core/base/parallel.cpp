// Sharing a list of work between threads.
#include <algorithm>
#include <exception>
#include <mutex>
#include <optional>
#include <shardwright/work.hpp>
#include <utility>
#include <vector>

#include "base/thread_pool.hpp"

namespace shardwright {
namespace {

class Stretches {
 public:
  Stretches(std::size_t items, std::size_t threads) {
    for (std::size_t t = 0; t < threads; ++t) stretches_.push_back({items * t / threads, items * (t + 1) / threads});
  }

  std::optional<std::size_t> take(std::size_t thread) {
    const std::lock_guard lock(mutex_);
    Stretch& own = stretches_[thread];
    if (own.left() == 0) {
      Stretch& longest = *std::ranges::max_element(stretches_, {}, &Stretch::left);
      const std::size_t middle = longest.next + longest.left() / 2;
      own = {middle, std::exchange(longest.end, middle)};
    }
    if (failure_ || own.left() == 0) return std::nullopt;
    return own.next++;
  }

  void fail(std::exception_ptr failure) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::move(failure);
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct Stretch {
    std::size_t next;
    std::size_t end;
    std::size_t left() const { return end - next; }
  };

  std::mutex mutex_;
  std::vector<Stretch> stretches_;
  std::exception_ptr failure_;
};

thread_local Work* work_of_thread = nullptr;

}  // namespace

CurrentWork::CurrentWork(Work* work) : outer_(std::exchange(work_of_thread, work)) {}
CurrentWork::~CurrentWork() { work_of_thread = outer_; }
Work* current_work() { return work_of_thread; }

void parallel_for(std::size_t items, std::size_t threads, const std::function<void(std::size_t, std::size_t)>& work) {
  ThreadPool pool(std::min(threads, items), ThreadPool::Load::waiting);
  Stretches stretches(items, static_cast<std::size_t>(pool.threads()));
  pool.run(pool.threads(), [&](std::int64_t thread) {
    try {
      while (const auto item = stretches.take(thread)) work(*item, thread);
    } catch (...) {
      stretches.fail(std::current_exception());
    }
  });
  stretches.rethrow();
}

}  // namespace shardwright
