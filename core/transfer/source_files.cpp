#include "transfer/source_files.hpp"

#include <array>

#include "transfer/read_plan.hpp"

namespace shardwright {

void SourceFiles::read_ranges(std::size_t file, std::span<const ByteRange> ranges) const {
  const ReadPlan* fetched = ReadPlan::in_use();
  if (fetched == nullptr) return open(file)->read_ranges(ranges);
  std::vector<ByteRange> missed;
  for (const ByteRange& range : ranges) {
    if (!fetched->fill(*this, file, range)) missed.push_back(range);
  }
  if (!missed.empty()) open(file)->read_ranges(missed);
}

void SourceFiles::read(std::size_t file, std::int64_t offset, std::span<std::byte> out) const {
  read_ranges(file, std::array{ByteRange{offset, out}});
}

}  // namespace shardwright
