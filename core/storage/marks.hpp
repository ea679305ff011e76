// The extended attribute by which local files that the host wrote are known again, whatever their names.
#pragma once

#include <filesystem>
#include <string>

namespace shardwright {

/// Marks each file below the folder. It does nothing on a file system without extended attributes.
void mark_as_written(const std::filesystem::path& folder);
bool has_mark(const std::filesystem::path& file, const std::string& name);

}  // namespace shardwright
