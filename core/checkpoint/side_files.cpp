#include "checkpoint/side_files.hpp"

#include <fmt/format.h>

#include <shardwright/state_dict.hpp>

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
  return fmt::format("{}: the checksum fails, so it changed after it was written", path_of(checkpoint, side).string());
}

std::string verified_contents(const SideFile& side) {
  std::string all;
  const std::uint64_t checksum = stream_side_file({}, side, [&](std::int64_t /*offset*/, auto bytes) {
    all.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  });
  if (const std::string problem = side_file_problem({}, side, checksum); !problem.empty()) throw Error(problem);
  return all;
}

StateDict files_of(const Checkpoint& checkpoint) {
  StateDict state{{}, {}, checkpoint.side_files, checkpoint.metadata, checkpoint.account};
  for (SideFile& side : state.files) side.source = path_of(checkpoint, side);
  return state;
}

Data read_json(const StateDict& state, std::string_view name) {
  const SideFile* side = state.file(name);
  if (side == nullptr) return {};
  Data contents = side->literal.empty() ? read_json_file(side->source) : parse_json(side->literal, side->name);
  contents.as_table();
  return contents;
}

void write_json(StateDict& state, std::string_view name, const Data& contents) {
  remove_file(state, name);
  const std::string text = contents.json(2) + "\n";
  state.files.push_back({.name = std::string(name), .size_bytes = std::ssize(text), .literal = text});
}

void remove_file(StateDict& state, std::string_view name) {
  std::erase_if(state.files, [&](const SideFile& side) { return side.name == name; });
}

bool same_bytes(const SideFile& a, const SideFile& b) {
  const auto is_there = [](const SideFile& side) { return !side.literal.empty() || exists(side.source); };
  const auto checksum = [](const SideFile& side) { return stream_side_file({}, side, [](auto... /*stretch*/) {}); };
  return a.size_bytes == b.size_bytes && is_there(a) && is_there(b) && checksum(a) == checksum(b);
}

}  // namespace shardwright
