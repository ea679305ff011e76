#include "transfer/checksum.hpp"

#include <fmt/format.h>
#include <xxhash.h>
#ifdef SHARDWRIGHT_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#endif
#include <zlib.h>
#ifdef SHARDWRIGHT_LIBDEFLATE
#include <libdeflate.h>
#endif

#include <algorithm>
#include <charconv>
#include <shardwright/error.hpp>

#include "base/buffer.hpp"
#include "base/file.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t block_bytes = 4096;

std::uint64_t hash_block(std::span<const std::byte> block, std::int64_t number) {
  return XXH3_64bits_withSeed(block.data(), block.size(), static_cast<std::uint64_t>(number));
}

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
    const std::int64_t number = offset / block_bytes;
    const std::int64_t length = std::min(block_bytes, size_ - number * block_bytes);
    const std::int64_t within = offset % block_bytes;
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
  std::uint64_t sum = 0;
  for (std::int64_t at = 0; at < std::ssize(bytes); at += block_bytes)
    sum += hash_block(slice(bytes, at, std::min(block_bytes, std::ssize(bytes) - at)), at / block_bytes);
  return sum;
}

std::uint64_t checksum_of(std::string_view bytes) { return checksum_of(bytes_in(bytes)); }

std::uint64_t stream_file(const std::filesystem::path& path,
                          const std::function<void(std::int64_t, std::span<const std::byte>)>& use) {
  constexpr std::int64_t step = 256 << 10;
  const File file(path, File::Mode::read);
  const std::int64_t size = file.size();
  Checksum checksum(size);
  Buffer buffer;
  for (std::int64_t at = 0; at < size; at += step) {
    const std::span<std::byte> bytes = buffer.take(std::min(step, size - at));
    file.read(at, bytes);
    checksum.add(at, bytes);
    use(at, bytes);
  }
  return checksum.value();
}

std::string to_hex(std::uint64_t checksum) {
  std::string digits(16, '0');
  for (auto digit = digits.rbegin(); checksum != 0; checksum /= 16) *digit++ = "0123456789abcdef"[checksum % 16];
  return digits;
}

std::uint64_t from_hex(const Data& text) {
  const std::string& digits = text.as_text();
  std::uint64_t value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
  if (to_hex(value) != digits) throw Error(fmt::format("{} is not a checksum", text.json()), {.where = text.origin()});
  return value;
}

}  // namespace shardwright
