#include <fmt/format.h>

#include <shardwright/text.hpp>
#include <shardwright/toml.hpp>

namespace shardwright {
namespace {

/// JSON's escapes are TOML's too, but TOML also forbids a bare delete character.
std::string quoted(const std::string& text) { return join(split(Data(text).json(), '\x7F'), "\\u007F"); }

std::string key_text(const std::string& key) {
  const auto is_bare = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; };
  return !key.empty() && std::ranges::all_of(key, is_bare) ? key : quoted(key);
}

std::string value_text(const Data& value) {
  if (value.is_text()) return quoted(value.as_text());
  std::vector<std::string> items;
  if (value.is_table()) {
    for (const auto& [key, item] : value.as_table()) items.push_back(key_text(key) + " = " + value_text(item));
    return "{ " + join(items) + " }";
  }
  if (!value.is_list()) return value.json();
  for (const Data& item : value.as_list()) items.push_back(value_text(item));
  return "[" + join(items) + "]";
}

std::string lines_below(const std::string& prefix, const Data& table, TableStyle style) {
  std::string values;
  std::string tables;
  for (const auto& [key, value] : table.as_table()) {
    if (value.is_null()) continue;
    const std::string name = prefix + key_text(key);
    if (!value.is_table()) {
      values += fmt::format("{} = {}\n", name, value_text(value));
    } else if (style == TableStyle::dotted) {
      tables += lines_below(name + ".", value, style);
    } else if (const std::string lines = lines_below("", value, TableStyle::dotted); !lines.empty()) {
      tables += fmt::format("\n[{}]\n{}", name, lines);
    }
  }
  return values + tables;
}

}  // namespace

std::string toml_text(const Data& table, TableStyle style) {
  const std::string text = lines_below("", table, style);
  return text.substr(text.starts_with('\n') ? 1 : 0);
}

}  // namespace shardwright
