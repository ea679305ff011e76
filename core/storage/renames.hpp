// The renames and removals that publishing needs, also on file systems that offer only the plain rename.
#pragma once

#include <filesystem>
#include <vector>

namespace shardwright {

/// Folders come after what they hold. Links are not followed.
std::vector<std::filesystem::path> all_below(const std::filesystem::path& folder);

/// Removes a file or a tree. What cannot be removed is in nobody's way, and is tried again by the next job.
void discard(const std::filesystem::path& path);

void move(const std::filesystem::path& from, const std::filesystem::path& to);

/// Moves a file unless one is at `to`. Of several machines that try at once, one gets true.
bool move_if_absent(const std::filesystem::path& from, const std::filesystem::path& to);

/// Swaps two paths in one step. Returns false where that cannot be done, as on NFS and Lustre.
bool exchange(const std::filesystem::path& a, const std::filesystem::path& b);

}  // namespace shardwright
