#include "model/part_cache.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t max_cached_bytes = 32 << 20;
/// However large they are, since each thread is in the middle of one.
constexpr std::size_t least_cached_parts = 24;
/// What the list and the map take for each.
constexpr std::int64_t part_overhead_bytes = 192;

}  // namespace

PartCache::Bytes PartCache::take(const Key& key, std::int64_t read_bytes) {
  const std::lock_guard lock(mutex_);
  const auto found = places_.find(key);
  if (found == places_.end()) return nullptr;
  const auto part = found->second;
  Bytes bytes = part->bytes;
  parts_.splice(parts_.end(), parts_, part);
  part->unread_bytes -= read_bytes;
  if (part->unread_bytes <= 0) forget(part);
  return bytes;
}

bool PartCache::has(const Key& key) {
  const std::lock_guard lock(mutex_);
  return places_.contains(key);
}

void PartCache::put(const Key& key, Bytes bytes, std::int64_t size_bytes, std::int64_t read_bytes) {
  const std::lock_guard lock(mutex_);
  if (read_bytes >= size_bytes || places_.contains(key)) return;
  places_[key] = parts_.insert(parts_.end(), {key, std::move(bytes), size_bytes, size_bytes - read_bytes});
  held_bytes_ += size_bytes + part_overhead_bytes;
  while (held_bytes_ > max_cached_bytes && parts_.size() > least_cached_parts) forget(parts_.begin());
}

void PartCache::forget(std::list<Part>::iterator part) {
  held_bytes_ -= part->size_bytes + part_overhead_bytes;
  places_.erase(part->key);
  parts_.erase(part);
}

}  // namespace shardwright
