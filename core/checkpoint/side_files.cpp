#include "checkpoint/side_files.hpp"

#include <fmt/format.h>

#include "base/file.hpp"
#include "transfer/checksum.hpp"

namespace shardwright {

std::uint64_t stream_side_file(const Checkpoint& checkpoint, const SideFile& side,
                               const std::function<void(std::int64_t, std::span<const std::byte>)>& use) {
  if (!side.literal.empty()) {
    use(0, bytes_in(side.literal));
    return checksum_of(side.literal);
  }
  return stream_file(path_of(checkpoint, side), use);
}

std::string side_file_problem(const Checkpoint& checkpoint, const SideFile& side, std::uint64_t checksum) {
  if (side.checksum.value_or(checksum) == checksum) return {};
  return fmt::format("{}: the checksum fails, so it changed after it was written",
                     (checkpoint.folder / side.name).string());
}

}  // namespace shardwright
