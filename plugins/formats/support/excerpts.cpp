#include "excerpts.hpp"

#include <algorithm>
#include <shardwright/files.hpp>
#include <shardwright/storage.hpp>

namespace shardwright {

const char* Excerpts::find(Range range) const {
  for (const Batch& batch : batches_) {
    const auto around = std::ranges::lower_bound(batch.ranges, range.end, {}, &Range::end);
    if (around != batch.ranges.end() && around->begin <= range.begin)
      return batch.bytes.data() + batch.starts[around - batch.ranges.begin()] + (range.begin - around->begin);
  }
  return nullptr;
}

void Excerpts::fetch(std::vector<Range> wanted) {
  std::erase_if(wanted, [&](Range range) { return range.size() <= 0 || find(range) != nullptr; });
  if (wanted.empty()) return;
  const auto file = open_file(path_);
  const std::int64_t file_bytes = file->size();
  std::ranges::sort(wanted);
  Batch batch;
  for (const Range range : wanted) append(batch.ranges, {range.begin, std::min(range.end, file_bytes)});
  wanted = {};
  batch.bytes.resize(static_cast<std::size_t>(count(batch.ranges)));
  std::vector<ByteRange> reads;
  std::size_t start = 0;
  for (const Range range : batch.ranges) {
    batch.starts.push_back(start);
    reads.push_back({range.begin, std::as_writable_bytes(std::span(batch.bytes).subspan(start, range.size()))});
    start += reads.back().out.size();
  }
  file->read_ranges(reads);
  batches_.push_back(std::move(batch));
}

std::string Excerpts::read(std::int64_t offset, std::int64_t size) const {
  const char* held = offset >= 0 && size > 0 && size <= INT64_MAX - offset ? find({offset, offset + size}) : nullptr;
  // A Git LFS pointer starts so, and read_bytes() explains it.
  if (held == nullptr || (offset == 0 && *held == 'v')) return read_bytes(path_, offset, size);
  return {held, static_cast<std::size_t>(size)};
}

}  // namespace shardwright
