// Keeping OpenBLAS within what it can do.
//
// Each call that is under way takes a workspace of up to 128 MiB, from a table of fixed size. OpenBLAS cannot report
// that either has run out: it tries for ever to map the memory, and ends the program when the table is full.
#pragma once

#include <cblas.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>

namespace shardwright::ops {

/// Held for the length of one call. It waits for a free place in the table.
class BlasTurn {
 public:
  BlasTurn() {
    std::unique_lock lock(calls().mutex);
    calls().ended.wait(lock, [] { return calls().under_way < calls().most; });
    number_ = ++calls().under_way;
  }
  ~BlasTurn() {
    const std::lock_guard lock(calls().mutex);
    --calls().under_way;
    calls().ended.notify_one();
  }
  BlasTurn(const BlasTurn&) = delete;
  BlasTurn& operator=(const BlasTurn&) = delete;

  /// Whether the calls under way could all map a workspace now, and as many again: other threads go on allocating.
  bool has_room() const {
    static const bool has_limit = is_limited(RLIMIT_AS) || is_limited(RLIMIT_DATA);
    if (!has_limit) return true;
    const std::size_t size = 2 * (number_ + 1) * workspace_bytes;
    void* trial = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return trial != MAP_FAILED && ::munmap(trial, size) == 0;
  }

 private:
  static constexpr std::size_t workspace_bytes = std::size_t{128} << 20;

  struct Calls {
    std::size_t most;
    std::size_t under_way = 0;
    std::mutex mutex{};
    std::condition_variable ended{};
  };

  /// The table has twice as many places as the threads that OpenBLAS was built for, and at least 50. Half are left to
  /// the program that embeds the host.
  static std::size_t most_calls() {
    const char* key = "MAX_THREADS=";
    const char* found = std::strstr(openblas_get_config(), key);
    return std::max<std::size_t>(25, found == nullptr ? 0 : std::strtoul(found + std::strlen(key), nullptr, 10));
  }

  static Calls& calls() {
    static Calls all{most_calls()};
    return all;
  }

  static bool is_limited(decltype(RLIMIT_AS) resource) {
    rlimit limit{};
    return ::getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  }

  std::size_t number_ = 0;
};

}  // namespace shardwright::ops
