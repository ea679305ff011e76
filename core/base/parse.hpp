// JSON (declared in files.hpp) and TOML, read into Data.
#pragma once

#include <filesystem>
#include <shardwright/data.hpp>
#include <shardwright/files.hpp>
#include <string>
#include <string_view>

namespace shardwright {

/// Deeper nesting is refused.
inline constexpr std::size_t max_nesting = 64;

/// Tables come in the order of the file, and values know their line.
Data read_toml_file(const std::filesystem::path& path);

}  // namespace shardwright
