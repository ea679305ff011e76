// Threads for the requests that are in flight.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>

#include "per_process.hpp"

namespace shardwright::http {

/// Work that was given to a Pool. One thread at a time uses it.
class Task {
 public:
  struct State;

  Task() = default;
  explicit Task(std::shared_ptr<State> state) : state_(std::move(state)) {}
  Task(Task&&) noexcept = default;
  Task& operator=(Task&& other) noexcept;
  /// Stops the work, and waits until it has let go of whatever it borrowed.
  ~Task();

  bool is_done() const;
  /// Throws what the work threw, or Cancelled if the job is to stop. Work that no thread has begun is done on this
  /// one, so a task may wait for tasks of its own.
  void wait();
  /// Asks the work to stop, without waiting.
  void cancel();

 private:
  std::shared_ptr<State> state_;
};

/// Its threads are started on demand, and take work in the order given. Any thread may call it.
class Pool {
 public:
  static constexpr std::size_t max_threads = 32;

  Pool();
  ~Pool();

  [[nodiscard]] Task start(std::function<void()> work) const;
  /// Calls `work(item)` for each item below `items`, side by side. The first exception stops all and is rethrown.
  void for_each(std::size_t items, const std::function<void(std::size_t)>& work) const;

 private:
  class Threads;
  PerProcess<Threads> threads_;
};

/// Throws Cancelled if this thread's task or job is to stop. Whatever waits calls it about ten times a second.
void check_for_stop();
/// Takes a lock that another thread may hold for as long as a request takes. Throws Cancelled meanwhile.
std::unique_lock<std::mutex> wait_for_lock(std::mutex& mutex);

}  // namespace shardwright::http
