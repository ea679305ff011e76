#include "transfer/checksum.hpp"

#include <zlib.h>
#ifdef SHARDWRIGHT_LIBDEFLATE
#include <libdeflate.h>
#endif

#include <algorithm>
#include <shardwright/storage.hpp>

#include "base/buffer.hpp"

namespace shardwright {
namespace {

std::uint64_t crc32_of(std::span<const std::byte> bytes) {
#ifdef SHARDWRIGHT_LIBDEFLATE
  return libdeflate_crc32(0, bytes.data(), bytes.size());
#else
  return crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
#endif
}

}  // namespace

Ranges Checksum::unseen(Range within) const {
  Ranges gaps;
  std::int64_t reached = within.begin;
  for (const Range& range : seen_) {
    append(gaps, {reached, std::min(range.begin, within.end)});
    reached = std::max(reached, range.end);
  }
  append(gaps, {reached, within.end});
  return gaps;
}

void Checksum::add(std::int64_t offset, std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  const Range range{offset, offset + std::ssize(bytes)};
  if (seen_.empty()) {
    add_new(offset, bytes);
    return append(seen_, range);
  }
  for (const Range& fresh : unseen(range)) add_new(fresh.begin, slice(bytes, fresh.begin - offset, fresh.size()));
  seen_.insert(std::ranges::upper_bound(seen_, range), range);
  Ranges merged;
  for (const Range& part : seen_) append(merged, part);
  seen_ = std::move(merged);
}

void Checksum::add_new(std::int64_t offset, std::span<const std::byte> bytes) {
  if (kind_ == ChecksumKind::native) return add_blocks(offset, bytes);
  // A CRC is linear: that of the whole is the XOR of its parts', each shifted by the bytes that follow it.
  sum_ ^= crc32_combine(crc32_of(bytes), 0, size_ - offset - std::ssize(bytes));
}

void Checksum::add_blocks(std::int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::int64_t number = offset / hashed_block_bytes;
    const std::int64_t length = std::min(hashed_block_bytes, size_ - number * hashed_block_bytes);
    const std::int64_t within = offset % hashed_block_bytes;
    const auto here = slice(bytes, 0, std::min(length - within, std::ssize(bytes)));
    if (std::ssize(here) == length) {
      sum_ += hash_block(here, number);
    } else {
      Fragments& fragments = unfinished_[number];
      fragments.block.resize(static_cast<std::size_t>(length));
      std::ranges::copy(here, fragments.block.begin() + within);
      fragments.filled += std::ssize(here);
      if (fragments.filled == length) {
        sum_ += hash_block(fragments.block, number);
        unfinished_.erase(number);
      }
    }
    offset += std::ssize(here);
    bytes = bytes.subspan(here.size());
  }
}

Ranges Checksum::missing() const {
  const std::lock_guard lock(mutex_);
  return unseen({0, size_});
}

bool Checksum::is_complete() const {
  const std::lock_guard lock(mutex_);
  return count(seen_) == size_;
}

std::uint64_t Checksum::value() const {
  const std::lock_guard lock(mutex_);
  return sum_;
}

std::uint64_t checksum_of(std::span<const std::byte> bytes, ChecksumKind kind) {
  if (kind == ChecksumKind::crc32) return crc32_of(bytes);
  return checksum_of(std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
}

std::int64_t step_bytes_for(const Location& file) { return file.is_local() ? 256 << 10 : 16 << 20; }

std::uint64_t stream_file(const Location& path,
                          const std::function<void(std::int64_t, std::span<const std::byte>)>& use) {
  const std::int64_t step = step_bytes_for(path);
  const auto file = open_file(path);
  const std::int64_t size = file->size();
  Checksum checksum(size);
  Buffer buffer;
  for (std::int64_t at = 0; at < size; at += step) {
    const std::span<std::byte> bytes = buffer.take(std::min(step, size - at));
    file->read(at, bytes);
    checksum.add(at, bytes);
    use(at, bytes);
  }
  return checksum.value();
}

}  // namespace shardwright
