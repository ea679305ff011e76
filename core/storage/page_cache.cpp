#include "storage/page_cache.hpp"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <shardwright/checked.hpp>

#include "base/machine.hpp"

namespace shardwright {
namespace {

/// Always a large job, if it syncs.
constexpr std::int64_t large_job_bytes = 512 << 20;
constexpr std::int64_t max_sampled_pages = 32;
/// No folio of the cache reaches this far past a file's end.
constexpr std::int64_t past_the_end_bytes = 1 << 30;

/// Nothing if the file cannot be mapped.
std::optional<bool> is_resident(const File& file, std::int64_t page) {
  const std::int64_t page_bytes = ::sysconf(_SC_PAGESIZE);
  void* mapped = ::mmap(nullptr, 1, PROT_NONE, MAP_SHARED, file.descriptor(), page * page_bytes);
  if (mapped == MAP_FAILED) return std::nullopt;
  unsigned char state = 0;
  const bool is_known = ::mincore(mapped, 1, &state) == 0;
  ::munmap(mapped, 1);
  return is_known ? std::optional((state & 1U) != 0) : std::nullopt;
}

bool reads_without_waiting(const File& file, std::int64_t offset) {
  char byte = 0;
  const iovec into{&byte, 1};
  return ::preadv2(file.descriptor(), &into, 1, offset, RWF_NOWAIT) == 1;
}

}  // namespace

bool should_bypass_cache(std::int64_t total_bytes, bool syncs) {
  // Some jobs ask for each tensor, and the answer takes several files.
  static const std::int64_t memory_bytes = total_memory_bytes();
  return total_bytes >= (syncs ? std::min(large_job_bytes, memory_bytes / 8) : memory_bytes / 4);
}

bool is_mostly_cached(const File& file) {
  const std::int64_t page_bytes = ::sysconf(_SC_PAGESIZE);
  const std::int64_t pages = ceil_divide(file.size(), page_bytes);
  if (pages == 0) return true;
  const std::int64_t samples = std::clamp<std::int64_t>(pages / 256, 1, max_sampled_pages);
  const std::int64_t step = pages / samples;
  // Of a file that the caller may not write, mincore says that every page is there, even one past its end.
  const bool is_truthful = is_resident(file, pages + past_the_end_bytes / page_bytes) == false;
  // A read that will not wait still fetches its page, so the next job must ask about others.
  const std::int64_t first =
      is_truthful ? step / 2 : std::chrono::steady_clock::now().time_since_epoch().count() % step;
  std::int64_t cached = 0;
  for (std::int64_t s = 0; s < samples; ++s) {
    const std::int64_t page = first + s * step;
    cached += is_truthful ? is_resident(file, page) == true : reads_without_waiting(file, page * page_bytes);
  }
  return 2 * cached > samples;
}

}  // namespace shardwright
