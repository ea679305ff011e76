// A state dict's files.
#include <shardwright/state_dict.hpp>

#include "base/file.hpp"
#include "base/parse.hpp"
#include "checkpoint/side_files.hpp"

namespace shardwright {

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
