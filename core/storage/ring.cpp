#include "storage/ring.hpp"

#ifdef SHARDWRIGHT_LIBURING
#include <liburing.h>
#endif

#include <cerrno>
#include <chrono>
#include <thread>

namespace shardwright {

#ifdef SHARDWRIGHT_LIBURING

std::unique_ptr<Ring> Ring::make() {
  std::unique_ptr<Ring> ring(new Ring);
  auto queues = std::make_unique<io_uring>();
  if (io_uring_queue_init(depth, queues.get(), 0) != 0) return nullptr;
  ring->queues_ = queues.release();
  // A filter of system calls may allow making a ring, and not using it.
  io_uring_prep_nop(io_uring_get_sqe(ring->queues_));
  return ring->submit() && ring->wait().result == 0 ? std::move(ring) : nullptr;
}

Ring::~Ring() {
  if (queues_ == nullptr) return;
  while (!is_idle()) wait();
  io_uring_queue_exit(queues_);
  delete queues_;
}

bool Ring::start(Action action, int descriptor, std::int64_t offset_bytes, std::span<const iovec> memory, void* tag) {
  if (is_refused_) return false;
  io_uring_sqe* entry = io_uring_get_sqe(queues_);
  const auto prepare = action == Action::read ? io_uring_prep_readv : io_uring_prep_writev;
  prepare(entry, descriptor, memory.data(), static_cast<unsigned>(memory.size()), offset_bytes);
  io_uring_sqe_set_data(entry, tag);
  return submit();
}

bool Ring::submit() {
  // An entry that was not taken stays in the queue, and would go with the next.
  is_refused_ = io_uring_submit(queues_) != 1;
  if (!is_refused_) ++in_flight_;
  return !is_refused_;
}

Ring::Completion Ring::wait() {
  io_uring_cqe* entry = nullptr;
  // The kernel may still use the request's memory, so there is no giving up. Completions come even if waiting fails.
  while (const int code = io_uring_wait_cqe(queues_, &entry)) {
    if (code != -EINTR) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  const Completion completion{io_uring_cqe_get_data(entry), entry->res};
  io_uring_cqe_seen(queues_, entry);
  --in_flight_;
  return completion;
}

#else

std::unique_ptr<Ring> Ring::make() { return nullptr; }
Ring::~Ring() = default;
bool Ring::start(Action, int, std::int64_t, std::span<const iovec>, void*) { return false; }
Ring::Completion Ring::wait() { return {}; }

#endif

}  // namespace shardwright
