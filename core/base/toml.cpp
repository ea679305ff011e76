#include <fmt/format.h>
#include <toml++/toml.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "base/parse.hpp"

namespace shardwright {
namespace {

constexpr std::size_t max_keys = 2000;
constexpr std::size_t max_shown_key_bytes = 200;
constexpr std::ptrdiff_t max_dots_in_key = 256;

/// toml++ bounds the nesting of values but not of dotted keys, and a very long one overflows its stack.
/// No key spans a comma outside quotes, so a long list of reals or of dotted names passes.
void refuse_long_keys(std::string_view text, const std::string& file) {
  std::size_t line_number = 0;
  for (const std::string& line : split(text, '\n')) {
    ++line_number;
    std::ptrdiff_t dots = 0;
    char quote = 0;
    for (std::size_t i = 0; i < line.size() && (quote != 0 || line[i] != '#'); ++i) {
      const char c = line[i];
      if (quote != 0) {
        if (c == '\\' && quote == '"') ++i;
        if (c == quote) quote = 0;
      } else if (c == '"' || c == '\'') {
        quote = c;
      } else if (c == ',') {
        dots = 0;
      } else if (c == '.' && ++dots > max_dots_in_key) {
        throw Error(fmt::format("a key has more than {} parts", max_dots_in_key),
                    {.where = fmt::format("{}:{}", file, line_number)});
      }
    }
  }
}

Data convert(const toml::node& node, const std::string& file, const std::string& key, std::size_t depth) {
  const toml::source_position at = node.source().begin;
  const std::string origin = key.empty() ? file : fmt::format("{}:{}:{} ({})", file, at.line, at.column, key);
  if (depth > max_nesting) throw Error(fmt::format("tables nest deeper than {} levels", max_nesting), {.where = file});
  Data data;
  if (const toml::table* table = node.as_table()) {
    // Tables are searched from end to end.
    if (table->size() > max_keys)
      throw Error(fmt::format("a table has more than {} keys", with_commas(max_keys)), {.where = origin});
    // toml++ sorts keys, but the order of mesh axes matters.
    std::vector<std::pair<const toml::key*, const toml::node*>> entries;
    for (const auto& [name, value] : *table) entries.emplace_back(&name, &value);
    std::ranges::stable_sort(
        entries, [](const auto& a, const auto& b) { return a.first->source().begin < b.first->source().begin; });
    Data::Table converted;
    for (const auto& [name, value] : entries) {
      const std::string text(name->str());
      converted.emplace_back(
          text,
          convert(*value, file, (key.empty() ? text : key + "." + text).substr(0, max_shown_key_bytes), depth + 1));
    }
    data = std::move(converted);
  } else if (const toml::array* array = node.as_array()) {
    data = Data::List{};
    for (const toml::node& item : *array) data.push(convert(item, file, key, depth + 1));
  } else if (const auto* text = node.as_string()) {
    data = text->get();
  } else if (const auto* integer = node.as_integer()) {
    data = integer->get();
  } else if (const auto* real = node.as_floating_point()) {
    data = real->get();
  } else if (const auto* flag = node.as_boolean()) {
    data = flag->get();
  } else {
    throw Error("a date or time means nothing here", {.where = origin, .works = "put it in quotes if it is text"});
  }
  data.set_origin(origin);
  return data;
}

}  // namespace

Data parse_toml(const std::string& text, const std::string& name) {
  refuse_long_keys(text, name);
  try {
    return convert(toml::parse(text), name, "", 0);
  } catch (const toml::parse_error& problem) {
    const std::string cause(problem.description());
    std::string works;
    if (cause.find("escape") != std::string::npos) works = "in a path, write / for \\, or use 'single quotes'";
    if (works.empty() && text.find("“") != std::string::npos) works = "plain \"quotes\" in place of “curly” ones";
    throw Error(fmt::format("{} is not valid TOML", name),
                {.where = fmt::format("{}:{}:{}", name, problem.source().begin.line, problem.source().begin.column),
                 .cause = cause,
                 .works = works});
  }
}

}  // namespace shardwright
