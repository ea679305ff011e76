#include "block_cache.hpp"

#include <algorithm>

namespace shardwright::http {
namespace {

constexpr std::int64_t max_held_bytes = 16 << 20;
constexpr std::int64_t least_ahead_bytes = 2 << 10;
constexpr std::int64_t max_ahead_bytes = 256 << 10;
constexpr std::int64_t max_tiny_read_bytes = 512;

/// With what it costs to keep track of.
std::int64_t weight_of(const std::vector<std::byte>& bytes) { return std::ssize(bytes) + 512; }

}  // namespace

const BlockCache::Blocks::value_type* BlockCache::block_before(const std::string& file,
                                                               std::int64_t offset_bytes) const {
  const auto after = blocks_.upper_bound({file, offset_bytes});
  return after == blocks_.begin() || std::prev(after)->first.first != file ? nullptr : &*std::prev(after);
}

ByteRange BlockCache::fill(const std::string& file, ByteRange range) const {
  const std::lock_guard lock(mutex_);
  while (!range.out.empty()) {
    const auto* found = block_before(file, range.offset_bytes);
    if (found == nullptr) break;
    const std::int64_t skipped = range.offset_bytes - found->first.second;
    const std::int64_t size = std::min(std::ssize(found->second.bytes) - skipped, std::ssize(range.out));
    if (size <= 0) break;
    std::copy_n(found->second.bytes.begin() + skipped, size, range.out.begin());
    range = {range.offset_bytes + size, range.out.subspan(size)};
  }
  return range;
}

std::int64_t BlockCache::ahead_bytes(const std::string& file, std::int64_t offset_bytes,
                                     std::int64_t read_bytes) const {
  if (read_bytes > max_tiny_read_bytes) return 0;
  const std::lock_guard lock(mutex_);
  const auto* found = block_before(file, offset_bytes);
  const bool goes_on = found != nullptr && found->first.second + std::ssize(found->second.bytes) == offset_bytes;
  return std::clamp(goes_on ? 2 * found->second.ahead_bytes : 0, least_ahead_bytes, max_ahead_bytes);
}

void BlockCache::add(const std::string& file, std::int64_t offset_bytes, std::vector<std::byte> bytes,
                     std::int64_t ahead_bytes) {
  const std::int64_t weight = weight_of(bytes);
  const std::lock_guard lock(mutex_);
  const auto [added, is_new] = blocks_.try_emplace({file, offset_bytes}, Block{std::move(bytes), ahead_bytes});
  if (!is_new) return;
  by_age_.push_back(added);
  for (held_bytes_ += weight; held_bytes_ > max_held_bytes; by_age_.pop_front()) {
    held_bytes_ -= weight_of(by_age_.front()->second.bytes);
    blocks_.erase(by_age_.front());
  }
}

}  // namespace shardwright::http
