// Scratch memory that is not cleared first.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace shardwright {

class Buffer {
 public:
  /// `size` bytes, valid until the next call. Earlier contents may be lost.
  std::span<std::byte> take(std::int64_t size) {
    const auto wanted = static_cast<std::size_t>(size);
    if (wanted > bytes_.size()) {
      bytes_ = {};
      storage_.reset();
      storage_ = std::make_unique_for_overwrite<std::byte[]>(wanted + page_bytes);
      // malloc's large blocks start 16 bytes into a page, where AMD processors copy several times slower.
      bytes_ = {storage_.get() + (-reinterpret_cast<std::uintptr_t>(storage_.get()) % page_bytes), wanted};
    }
    return bytes_.first(wanted);
  }

 private:
  static constexpr std::size_t page_bytes = 4096;

  std::unique_ptr<std::byte[]> storage_;
  std::span<std::byte> bytes_;
};

template <class T>
std::span<T> slice(std::span<T> all, std::int64_t offset, std::int64_t size) {
  return all.subspan(static_cast<std::size_t>(offset), static_cast<std::size_t>(size));
}

}  // namespace shardwright
