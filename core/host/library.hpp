// Opening shared libraries. Boost.DLL is confined to this file's source.
#pragma once

#include <filesystem>
#include <shardwright/registry.hpp>

namespace shardwright {

inline constexpr const char* lazy_ending = ".lazy.so";

using PluginEntry = void (*)(Registry&);

/// Loads a plugin for good: objects that it made may outlive any host.
PluginEntry open_plugin(const std::filesystem::path& path);

/// The file that the core library was loaded from.
std::filesystem::path library_file();
inline std::filesystem::path library_folder() { return library_file().parent_path(); }

}  // namespace shardwright
