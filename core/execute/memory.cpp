#include "execute/memory.hpp"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string>
#include <utility>

#include "base/machine.hpp"

namespace shardwright {
namespace {

constexpr std::size_t line_bytes = 64;
constexpr std::size_t huge_page_bytes = 2 << 20;
constexpr std::size_t max_spare_bytes = 80 << 20;

/// Large blocks bypass malloc, whose heap would grow with the holes that they leave.
std::byte* allocate(std::size_t size) {
  void* block = size < huge_page_bytes
                    ? std::aligned_alloc(line_bytes, size)
                    : ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == nullptr || block == MAP_FAILED) throw std::bad_alloc();
  if (size >= huge_page_bytes) ::madvise(block, size, MADV_HUGEPAGE);
  return static_cast<std::byte*>(block);
}

void release(std::byte* block, std::size_t size) {
  if (size < huge_page_bytes) {
    std::free(block);
  } else {
    ::munmap(block, size);
  }
}

}  // namespace

Block lone_block(std::size_t bytes) {
  const std::size_t size = bytes < huge_page_bytes ? (bytes / line_bytes + 1) * line_bytes : bytes;
  return {allocate(size), [size](std::byte* block) { release(block, size); }};
}

Memory::~Memory() {
  for (const auto& [size, block] : spare_) release(block, size);
}

Block Memory::take(std::int64_t bytes) {
  const std::size_t size = (static_cast<std::size_t>(bytes) / line_bytes + 1) * line_bytes;
  std::byte* block = nullptr;
  {
    const std::lock_guard lock(mutex_);
    // The one given back last is the likeliest to be in the cache.
    if (auto after = spare_.upper_bound(size); after != spare_.begin() && (--after)->first == size) {
      block = spare_.extract(after).mapped();
      spare_bytes_ -= size;
    } else if (size > max_spare_bytes) {
      // This block sets the peak, and spares should not add to it.
      for (const auto& spare : std::exchange(spare_, {})) release(spare.second, spare.first);
      spare_bytes_ = 0;
    }
  }
  return {block != nullptr ? block : allocate(size), [this, size](std::byte* used) { give_back(used, size); }};
}

void Memory::give_back(std::byte* block, std::size_t size) {
  const std::lock_guard lock(mutex_);
  if (spare_bytes_ + size > max_spare_bytes) return release(block, size);
  try {
    spare_.emplace(size, block);
    spare_bytes_ += size;
  } catch (const std::bad_alloc&) {
    // This runs in a deleter, from which an exception would end the program.
    release(block, size);
  }
}

std::int64_t available_memory_bytes() {
  std::int64_t bytes = total_memory_bytes();
  std::ifstream system("/proc/meminfo");
  for (std::string word; system >> word;) {
    if (std::int64_t kib = 0; word == "MemAvailable:" && system >> kib) bytes = std::min(bytes, kib * 1024);
  }
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur < static_cast<rlim_t>(bytes))
      bytes = static_cast<std::int64_t>(limit.rlim_cur);
  }
  return bytes;
}

}  // namespace shardwright
