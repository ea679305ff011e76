#include <fmt/format.h>

#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <shardwright/error.hpp>

#include "base/file.hpp"
#include "base/parse.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t max_file_bytes = 100'000'000;

/// Stands in for NaN and Infinity while the strict parser reads them: a string that no file holds.
constexpr std::string_view marker_escaped = "\\u0000\\u0001";
constexpr std::string_view marker{"\0\1", 2};

std::string quote_non_finite(std::string_view text) {
  std::string out;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto word_here = [&]() -> std::string_view {
      for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
        if (text.substr(i).starts_with(word)) return word;
      }
      return {};
    };
    if (const std::string_view word = in_string ? "" : word_here(); !word.empty()) {
      out += fmt::format("\"{}{}\"", marker_escaped, word);
      i += word.size() - 1;
      continue;
    }
    out += text[i];
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == '\\' && i + 1 < text.size()) out += text[++i];
  }
  return out;
}

/// Builds Data from nlohmann's events, which keeps the order of keys and shows repeated ones.
class Builder {
 public:
  Builder(const std::string& name, bool by_hand) : name_(name), by_hand_(by_hand) {}

  Data parse(std::string_view text) {
    nlohmann::json::sax_parse(text, this);
    return std::move(result_);
  }

  bool null() { return add({}); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) {
    return value > std::numeric_limits<std::int64_t>::max() ? add(static_cast<double>(value)) : add(value);
  }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) {
    return by_hand_ && value.starts_with(marker) ? add(std::strtod(value.c_str() + marker.size(), nullptr))
                                                 : add(value);
  }
  static bool binary(nlohmann::json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(true); }
  bool start_array(std::size_t /*size*/) { return open(false); }
  bool key(std::string& key) {
    open_.back().table.emplace_back(key, Data());
    return true;
  }
  bool end_array() {
    Data::List list = std::move(open_.back().list);
    open_.pop_back();
    return add(std::move(list));
  }
  bool end_object() {
    Data::Table table = std::move(open_.back().table);
    open_.pop_back();
    keys_.clear();
    for (const auto& entry : table) keys_.emplace_back(entry.first);
    std::ranges::sort(keys_);
    if (const auto twice = std::ranges::adjacent_find(keys_); twice != keys_.end()) {
      fail(fmt::format("the key \"{}\" appears twice", *twice));
    }
    return add(std::move(table));
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const std::exception& problem) {
    const std::string_view what = problem.what();
    fail(std::string(what.substr(what.find("] ") + 2, 300)));
  }

 private:
  struct Open {
    bool is_table;
    Data::Table table{};
    Data::List list{};
  };

  [[noreturn]] void fail(const std::string& cause) const {
    throw Error(fmt::format("{} is not valid JSON", name_), {.cause = cause});
  }

  bool open(bool is_table) {
    if (open_.size() == max_nesting) fail(fmt::format("it nests deeper than {} levels", max_nesting));
    open_.push_back({is_table});
    return true;
  }

  std::string origin() const {
    std::string path;
    for (const Open& level : open_) {
      path += level.is_table ? (path.empty() ? "" : ".") + level.table.back().first
                             : fmt::format("[{}]", level.list.size());
    }
    return path.empty() ? name_ : fmt::format("{} ({})", name_, path);
  }

  bool add(Data value) {
    if (by_hand_) value.set_origin(origin());
    if (open_.empty()) {
      result_ = std::move(value);
    } else if (open_.back().is_table) {
      open_.back().table.back().second = std::move(value);
    } else {
      open_.back().list.push_back(std::move(value));
    }
    return true;
  }

  const std::string& name_;
  bool by_hand_;
  std::vector<Open> open_;
  std::vector<std::string_view> keys_;
  Data result_;
};

}  // namespace

Data parse_json(std::string_view text, const std::string& name) { return Builder(name, false).parse(text); }

Data read_json_file(const std::filesystem::path& path) {
  return Builder(path.native(), true).parse(quote_non_finite(read_text_file(path, max_file_bytes)));
}

}  // namespace shardwright
