// Memory that a device reads or fills.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace shardwright {

/// As a Buffer, but in huge pages where the system has them. Direct I/O pins every page of a request and lists it for
/// the disk, which with small pages costs more than copying the bytes.
class IoBuffer {
 public:
  /// `size` bytes at the start of a page, valid until the next call. Earlier contents may be lost.
  std::span<std::byte> take(std::int64_t size);

 private:
  struct Unmap {
    std::size_t size_bytes;
    void operator()(std::byte* start) const;
  };

  std::unique_ptr<std::byte, Unmap> mapping_;
};

}  // namespace shardwright
