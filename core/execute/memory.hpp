// Memory for tensors. Blocks are reused, since the first touch of fresh pages costs as much as many an op.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <shardwright/dtype.hpp>
#include <shardwright/region.hpp>
#include <span>
#include <vector>

namespace shardwright {

using Block = std::shared_ptr<std::byte>;

/// A block that belongs to no Memory.
Block lone_block(std::size_t bytes);

/// Thread-safe. It must outlive its blocks.
class Memory {
 public:
  Memory() = default;
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  /// Not cleared.
  Block take(std::int64_t bytes);

 private:
  void give_back(std::byte* block, std::size_t size);

  std::mutex mutex_;
  std::multimap<std::size_t, std::byte*> spare_;
  std::size_t spare_bytes_ = 0;
};

/// A whole tensor, outside any program.
struct HostTensor {
  Shape shape;
  DType dtype = DType::f32;
  std::vector<std::byte> bytes = std::vector<std::byte>(static_cast<std::size_t>(bytes_of(dtype, count(shape))));

  template <class T>
  std::span<T> as() {
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
  template <class T>
  std::span<const T> as() const {
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
};

/// What this process could still use without swapping.
std::int64_t available_memory_bytes();

}  // namespace shardwright
