// Settings as the text of a TOML file.
#pragma once

#include <shardwright/data.hpp>
#include <string>

namespace shardwright {

enum class TableStyle : std::uint8_t {
  /// `[table]` above its keys.
  headings,
  /// `table.key = value`, which may follow any other such lines.
  dotted,
};

/// Nulls are left out.
std::string toml_text(const Data& table, TableStyle style);

}  // namespace shardwright
