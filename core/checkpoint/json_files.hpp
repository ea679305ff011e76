// A state dict's JSON files.
#pragma once

#include <shardwright/state_dict.hpp>

namespace shardwright {

/// A checkpoint's own files and account, with no tensors and no config yet.
StateDict files_of(const Checkpoint& checkpoint);

/// Null if there is no such file.
Data read_json(const StateDict& state, std::string_view name);

/// Adds the file, or replaces the one of that name.
void write_json(StateDict& state, std::string_view name, const Data& contents);

void remove_file(StateDict& state, std::string_view name);

/// Whether both can be read, and hold the same bytes.
bool same_bytes(const SideFile& a, const SideFile& b);

}  // namespace shardwright
