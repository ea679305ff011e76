// TOML files, read into Data and written from it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <shardwright/data.hpp>
#include <string>

namespace shardwright {

/// Tables come in the order of the file, and values know their line.
SHARDWRIGHT_API Data read_toml_file(const std::filesystem::path& path);

enum class TableStyle : std::uint8_t {
  /// `[table]` above its keys.
  headings,
  /// `table.key = value`, which may follow any other such lines.
  dotted,
};

/// Nulls are left out.
SHARDWRIGHT_API std::string toml_text(const Data& table, TableStyle style);

}  // namespace shardwright
