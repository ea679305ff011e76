// Reads and writes that the kernel carries out while the caller works: io_uring.
#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <memory>
#include <span>

struct io_uring;

namespace shardwright {

/// One thread at a time calls it. Destroying it waits for all that is in flight.
class Ring {
 public:
  enum class Action : std::uint8_t { read, write };

  struct Completion {
    void* tag;
    /// The bytes that were moved, or minus an errno.
    int result;
  };

  /// Null if the kernel, a container or the build has no io_uring.
  static std::unique_ptr<Ring> make();
  ~Ring();
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  bool is_idle() const { return in_flight_ == 0; }
  bool is_full() const { return in_flight_ == depth; }

  /// It must not be full. The descriptor may be closed at once, but `memory` and its list must stay until the request
  /// completes. Returns false if the kernel refuses, and from then on.
  bool start(Action action, int descriptor, std::int64_t offset_bytes, std::span<const iovec> memory, void* tag);
  /// For any one request. It must not be idle.
  Completion wait();

 private:
  static constexpr unsigned depth = 64;

  Ring() = default;
  bool submit();

  io_uring* queues_ = nullptr;
  unsigned in_flight_ = 0;
  bool is_refused_ = false;
};

}  // namespace shardwright
