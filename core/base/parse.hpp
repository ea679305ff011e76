// JSON (declared in files.hpp) and TOML, read into Data.
#pragma once

#include <shardwright/data.hpp>
#include <shardwright/files.hpp>
#include <shardwright/limits.hpp>
#include <shardwright/toml.hpp>
#include <string>
#include <string_view>

namespace shardwright {

/// JSON is measured before it is parsed, so what is past one of these is refused at once and allocates nothing.
struct JsonLimits {
  std::int64_t values = 16'000'000;
  /// Of a table that is not the outermost.
  std::int64_t inner_keys = max_tensors;
  std::int64_t list_items = values;
  /// What the items of a list are, for the message.
  std::string_view items_noun = "items in a list";
};

Data parse_json(std::string_view text, const std::string& name, const JsonLimits& limits);

/// The texts of read_json_file() and read_toml_file(). `name` is the start of each value's origin.
Data parse_edited_json(std::string_view text, const std::string& name);
Data parse_toml(const std::string& text, const std::string& name);

}  // namespace shardwright
