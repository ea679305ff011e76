#include "pipeline/files/yaml.hpp"

#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include <charconv>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/limits.hpp>
#include <shardwright/text.hpp>

namespace shardwright::pipeline {
namespace {

constexpr std::int64_t max_file_bytes = 1'000'000;
/// Aliases let a small file stand for a huge one.
constexpr std::int64_t max_values = 200'000;
constexpr std::size_t max_keys = 2000;

template <class Number>
bool parses_as(std::string_view text, Number& value) {
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
  return status == std::errc{} && end == text.data() + text.size();
}

Data scalar_from(const YAML::Node& node) {
  const std::string& text = node.Scalar();
  if (node.Tag() == "!" || node.Tag().ends_with(":str")) return text;
  std::string word = lower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  std::erase(word, '_');
  if (word.starts_with('+')) word.erase(0, 1);
  if (std::int64_t whole = 0; parses_as(word, whole)) return whole;
  if (double real = 0; parses_as(word, real)) return real;
  return text;
}

class Converter {
 public:
  explicit Converter(std::string file) : file_(std::move(file)) {}

  Data convert(const YAML::Node& node, const std::string& path, std::size_t depth) {
    if (++values_ > max_values || depth > max_nesting || (node.IsMap() && node.size() > max_keys)) {
      throw Error(fmt::format("{} is too large", file_),
                  {.cause = fmt::format("the limits are {} values, {} keys in a table and {} levels, aliases included",
                                        with_commas(max_values), with_commas(max_keys), max_nesting)});
    }
    Data value;
    if (node.IsScalar()) value = scalar_from(node);
    if (node.IsMap()) value = table_from(node, path, depth);
    if (node.IsSequence()) {
      value = Data::List{};
      for (const YAML::Node& item : node)
        value.push(convert(item, fmt::format("{}[{}]", path, value.as_list().size()), depth + 1));
    }
    value.set_origin(path.empty() ? file_ : fmt::format("{}:{} ({})", file_, node.Mark().line + 1, path));
    return value;
  }

 private:
  Data table_from(const YAML::Node& node, const std::string& path, std::size_t depth) {
    Data table = Data::Table{};
    for (const auto& entry : node) {
      const std::string& key = entry.first.Scalar();
      if (key != "<<") {
        const std::string shown = key.substr(0, 60);
        table.set(key, convert(entry.second, path.empty() ? shown : path + "." + shown, depth + 1));
        continue;
      }
      const Data merged = convert(entry.second, path, depth + 1);
      for (const Data& source : merged.is_list() ? merged.as_list() : Data::List(1, merged)) {
        for (const auto& [name, value] : source.as_table()) {
          if (!table.has(name)) table.set(name, value);
        }
      }
    }
    return table;
  }

  std::string file_;
  std::int64_t values_ = 0;
};

}  // namespace

Data read_yaml_file(const std::filesystem::path& path) {
  const std::string text = read_text_file(path, max_file_bytes);
  // YAML would take one for part of a key, and lose the line without a word.
  if (const std::size_t at = text.find("\u00A0"); at != std::string::npos) {
    throw Error(fmt::format("{} has a no-break space, as text from a web page does", path.string()),
                {.where = fmt::format("{}:{}", path.string(), split(text.substr(0, at), '\n').size()),
                 .works = "plain spaces"});
  }
  if (contains(text, '\r') && !contains(text, '\n'))
    throw Error(fmt::format("the lines of {} end in a carriage return alone", path.string()), {.works = "line feeds"});
  try {
    return Converter(path.string()).convert(YAML::Load(text), "", 0);
  } catch (const YAML::Exception& problem) {
    throw Error(fmt::format("{} is not valid YAML", path.string()),
                {.where = fmt::format("{}:{}", path.string(), problem.mark.line + 1),
                 .cause = problem.msg,
                 .works = contains(text, '\t') ? "spaces for indenting, not tabs" : ""});
  }
}

}  // namespace shardwright::pipeline
