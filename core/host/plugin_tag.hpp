// Judging a plugin from its file. dlopen would run its constructors first, and dies on a truncated file.
#pragma once

#include <filesystem>
#include <string>

namespace shardwright {

/// The name in the plugin's tag. Throws if the file is damaged, foreign or built against other headers.
std::string read_plugin_name(const std::filesystem::path& path);

}  // namespace shardwright
