#include "base/io_buffer.hpp"

#include <sys/mman.h>

#include <new>

namespace shardwright {
namespace {

constexpr std::size_t huge_page_bytes = 2 << 20;

std::byte* first_huge_page(std::byte* start) {
  return start + (-reinterpret_cast<std::uintptr_t>(start) % huge_page_bytes);
}

}  // namespace

void IoBuffer::Unmap::operator()(std::byte* start) const { ::munmap(start, size_bytes); }

std::span<std::byte> IoBuffer::take(std::int64_t size) {
  const auto wanted = static_cast<std::size_t>(size);
  if (wanted == 0) return {};
  if (!mapping_ || wanted + huge_page_bytes > mapping_.get_deleter().size_bytes) {
    mapping_.reset();
    // The rest of the last huge page stays in small ones, which take no memory until a larger size is asked for.
    const std::size_t whole = wanted - wanted % huge_page_bytes;
    const std::size_t mapped = whole + 2 * huge_page_bytes;
    void* start = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    mapping_ = {static_cast<std::byte*>(start), Unmap{mapped}};
    ::madvise(first_huge_page(mapping_.get()), whole, MADV_HUGEPAGE);
  }
  return {first_huge_page(mapping_.get()), wanted};
}

}  // namespace shardwright
