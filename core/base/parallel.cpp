#include "base/parallel.hpp"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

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

}  // namespace

std::size_t available_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return static_cast<std::size_t>(CPU_COUNT(&cores));
  return std::max(1U, std::thread::hardware_concurrency());
}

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

void parallel_for(std::size_t items, std::size_t threads, const std::function<void(std::size_t, std::size_t)>& work) {
  threads = affordable_threads(std::min(threads, items));
  Stretches stretches(items, threads);
  const auto run = [&](std::size_t thread) {
    try {
      while (const auto item = stretches.take(thread)) work(*item, thread);
    } catch (...) {
      stretches.fail(std::current_exception());
    }
  };
  {
    std::vector<std::jthread> others;
    try {
      for (std::size_t t = 1; t < threads; ++t) others.emplace_back(run, t);
    } catch (const std::exception&) {
      // The threads that did start take over the others' stretches.
    }
    run(0);
  }
  stretches.rethrow();
}

}  // namespace shardwright
