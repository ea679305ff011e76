#include "pool.hpp"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <shardwright/work.hpp>
#include <thread>
#include <utility>
#include <vector>

namespace shardwright::http {

struct Task::State {
  std::function<void()> work{};
  /// Whoever sets it does the work, or drops it.
  std::atomic<bool> is_claimed = false;
  std::atomic<bool> is_cancelled = false;
  std::mutex mutex{};
  std::condition_variable has_ended{};
  bool is_done = false;
  std::exception_ptr problem{};

  void run_if_unclaimed() {
    if (is_claimed.exchange(true)) return;
    try {
      if (is_cancelled) throw Cancelled();
      work();
    } catch (...) {
      problem = std::current_exception();
    }
    work = nullptr;
    const std::lock_guard lock(mutex);
    is_done = true;
    has_ended.notify_all();
  }

  bool ends_soon() {
    std::unique_lock lock(mutex);
    return has_ended.wait_for(lock, std::chrono::milliseconds(100), [&] { return is_done; });
  }
};

namespace {

// The work takes no argument by which to learn of a stop, since it may wait many calls further down.
thread_local const Task::State* task_of_thread = nullptr;

}  // namespace

void check_for_stop() {
  if (task_of_thread != nullptr && task_of_thread->is_cancelled) throw Cancelled();
  if (Work* work = current_work()) work->advance(0);
}

std::unique_lock<std::mutex> wait_for_lock(std::mutex& mutex) {
  std::unique_lock lock(mutex, std::defer_lock);
  while (!lock.try_lock()) {
    check_for_stop();
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return lock;
}

Task& Task::operator=(Task&& other) noexcept {
  const Task old(std::exchange(state_, std::move(other.state_)));
  return *this;
}

Task::~Task() {
  if (!state_) return;
  cancel();
  state_->run_if_unclaimed();
  while (!state_->ends_soon()) {
  }
}

bool Task::is_done() const {
  if (!state_) return true;
  const std::lock_guard lock(state_->mutex);
  return state_->is_done;
}

void Task::wait() {
  if (!state_) return;
  state_->run_if_unclaimed();
  while (!state_->ends_soon()) check_for_stop();
  if (state_->problem) std::rethrow_exception(state_->problem);
}

void Task::cancel() {
  if (state_) state_->is_cancelled = true;
}

class Pool::Threads {
 public:
  ~Threads() {
    {
      const std::lock_guard lock(line_->mutex);
      line_->is_closed = true;
    }
    line_->has_work.notify_all();
    // A task may have held the last reference to the pool's owner.
    for (std::thread& thread : threads_)
      thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
  }

  void add(std::shared_ptr<Task::State> task) {
    const std::lock_guard lock(line_->mutex);
    if (line_->idle_threads <= line_->tasks.size() && threads_.size() < max_threads) add_thread();
    line_->tasks.push_back(std::move(task));
    line_->has_work.notify_one();
  }

 private:
  struct Line {
    std::mutex mutex;
    std::condition_variable has_work;
    std::deque<std::shared_ptr<Task::State>> tasks;
    std::size_t idle_threads = 0;
    bool is_closed = false;

    std::shared_ptr<Task::State> take() {
      std::unique_lock lock(mutex);
      ++idle_threads;
      has_work.wait(lock, [&] { return is_closed || !tasks.empty(); });
      --idle_threads;
      if (is_closed) return nullptr;
      std::shared_ptr<Task::State> task = std::move(tasks.front());
      tasks.pop_front();
      return task;
    }
  };

  void add_thread() {
    try {
      threads_.emplace_back([line = line_] {
        while (const std::shared_ptr<Task::State> task = line->take()) {
          task_of_thread = task.get();
          task->run_if_unclaimed();
          task_of_thread = nullptr;
        }
      });
    } catch (const std::system_error&) {
      // Where threads are rationed, fewer will do.
      if (threads_.empty()) throw;
    }
  }

  std::shared_ptr<Line> line_ = std::make_shared<Line>();
  std::vector<std::thread> threads_;
};

Pool::Pool() = default;
Pool::~Pool() = default;

Task Pool::start(std::function<void()> work) const {
  auto state = std::make_shared<Task::State>();
  state->work = std::move(work);
  threads_.get().add(state);
  return Task(std::move(state));
}

void Pool::for_each(std::size_t items, const std::function<void(std::size_t)>& work) const {
  if (items == 1) return work(0);
  std::atomic<std::size_t> next = 0;
  const auto work_through = [&] {
    try {
      for (std::size_t item = next++; item < items; item = next++) work(item);
    } catch (...) {
      next = items;
      throw;
    }
  };
  std::vector<Task> tasks;
  try {
    while (tasks.size() < std::min(items, max_threads)) tasks.push_back(start(work_through));
    for (Task& task : tasks) task.wait();
  } catch (...) {
    next = items;
    for (Task& task : tasks) task.cancel();
    throw;
  }
}

}  // namespace shardwright::http
