// Who may use an output: folders that are no more open than their source, and replacements that keep what they replace.
#pragma once

#include <filesystem>
#include <shardwright/location.hpp>

namespace shardwright {

/// Makes one folder, unless it is there. Group and others get no more than `allowed` and the umask leave them.
void make_folder(const std::filesystem::path& folder, std::filesystem::perms allowed);

/// The mode of a folder; all bits if there is none to limit anything.
std::filesystem::perms mode_of_folder(const Location& folder);

/// Gives `successor` the group, access lists and mode of `old`, with `added` bits for as long as it is being filled.
/// Throws if that would hand the group's rights to another group.
void inherit_access(const std::filesystem::path& old, const std::filesystem::path& successor,
                    std::filesystem::perms added = std::filesystem::perms::none);

}  // namespace shardwright
