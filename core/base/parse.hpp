// JSON and TOML, read into Data.
#pragma once

#include <filesystem>
#include <shardwright/data.hpp>
#include <string>
#include <string_view>

namespace shardwright {

/// Deeper nesting is refused.
inline constexpr std::size_t max_nesting = 64;

/// JSON that a program wrote. A repeated key is an error. `name` says in errors what was being read.
Data parse_json(std::string_view text, const std::string& name);

/// JSON that a person may have edited. Values know their origin, and Python's NaN and Infinity are read.
Data read_json_file(const std::filesystem::path& path);

/// Tables come in the order of the file, and values know their line.
Data read_toml_file(const std::filesystem::path& path);

}  // namespace shardwright
