#include "storage/write_blocks.hpp"

#include <algorithm>

namespace shardwright {
namespace {

WriteBlocks::Place end_of(const WriteBlocks::Run& run) { return {run.place.first, run.place.second + run.size_bytes}; }

/// `range` overlaps none of the others.
void add_filled(Ranges& filled, Range range) {
  auto at = std::ranges::upper_bound(filled, range);
  if (at != filled.end() && at->begin == range.end) {
    range.end = at->end;
    at = filled.erase(at);
  }
  if (at != filled.begin() && std::prev(at)->end == range.begin) {
    std::prev(at)->end = range.end;
  } else {
    filled.insert(at, range);
  }
}

}  // namespace

WriteBlocks::WriteBlocks(std::int64_t block_bytes, std::int64_t blocks)
    : block_bytes_(block_bytes), blocks_(static_cast<double>(blocks)) {
  std::byte* start = memory_.take(blocks * block_bytes).data();
  while (blocks-- > 0) free_.push_back(start + blocks * block_bytes);
}

std::span<std::byte> WriteBlocks::claim(Place place) {
  auto block = begun_.find(block_of(place));
  if (block == begun_.end()) {
    if (free_.empty()) return {};
    block = begun_.emplace(block_of(place), Begun{free_.back()}).first;
    free_.pop_back();
  }
  ++block->second.claims;
  return {block->second.memory + place.second % block_bytes_, block->second.memory + block_bytes_};
}

WriteBlocks::Run WriteBlocks::commit(Place place, std::int64_t size_bytes, std::int64_t enough_bytes) {
  const auto block = begun_.find(block_of(place));
  Begun& begun = block->second;
  --begun.claims;
  const std::int64_t within = place.second % block_bytes_;
  add_filled(begun.filled, {within, within + size_bytes});
  if (begun.filled.front().size() < block_bytes_) return {};
  const auto run = add_full(block->first, begun.memory, enough_bytes);
  begun_.erase(block);
  return run->second.size_bytes >= enough_bytes ? take(run) : Run();
}

WriteBlocks::Runs::iterator WriteBlocks::add_full(Place place, std::byte* memory, std::int64_t enough_bytes) {
  const auto next = full_.upper_bound(place);
  const bool follows = next != full_.begin() && end_of(std::prev(next)->second) == place;
  const auto found = follows ? std::prev(next) : full_.emplace_hint(next, place, Run{place});
  Run& run = found->second;
  run.parts.emplace_back(memory, static_cast<std::size_t>(block_bytes_));
  run.size_bytes += block_bytes_;
  ++full_blocks_;
  if (next != full_.end() && next->first == end_of(run) && run.size_bytes < enough_bytes) {
    run.parts.insert(run.parts.end(), next->second.parts.begin(), next->second.parts.end());
    run.size_bytes += next->second.size_bytes;
    full_.erase(next);
  }
  return found;
}

WriteBlocks::Run WriteBlocks::take(Runs::iterator run) {
  full_blocks_ -= run->second.parts.size();
  return std::move(full_.extract(run).mapped());
}

WriteBlocks::Run WriteBlocks::take_longest(std::int64_t least_bytes) {
  const auto longest = std::ranges::max_element(full_, {}, [](const auto& entry) { return entry.second.size_bytes; });
  return longest != full_.end() && longest->second.size_bytes >= least_bytes ? take(longest) : Run();
}

std::vector<WriteBlocks::Run> WriteBlocks::take_begun() {
  std::vector<Run> runs;
  for (const auto& [place, begun] : begun_) {
    if (begun.claims > 0) continue;
    for (const Range& range : begun.filled) {
      runs.push_back({{place.first, place.second + range.begin},
                      range.size(),
                      {std::span(begun.memory + range.begin, begun.memory + range.end)}});
    }
  }
  std::erase_if(begun_, [&](const auto& entry) {
    if (entry.second.claims == 0) free_.push_back(entry.second.memory);
    return entry.second.claims == 0;
  });
  return runs;
}

void WriteBlocks::release(const Run& run) {
  // Backwards, so that blocks which lie side by side are claimed in that order again.
  for (auto part = run.parts.rbegin(); part != run.parts.rend(); ++part) free_.push_back(part->data());
}

}  // namespace shardwright
