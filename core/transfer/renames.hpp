// The renames that publishing needs, on file systems that offer only the plain one.
#pragma once

#include <filesystem>

namespace shardwright {

void move(const std::filesystem::path& from, const std::filesystem::path& to);

/// Moves a file unless one is at `to`. Of several machines that try at once, one gets true.
bool move_if_absent(const std::filesystem::path& from, const std::filesystem::path& to);

/// Swaps two paths in one step. Returns false where that cannot be done, as on NFS and Lustre.
bool exchange(const std::filesystem::path& a, const std::filesystem::path& b);

}  // namespace shardwright
