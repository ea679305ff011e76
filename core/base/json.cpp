#include <fmt/format.h>
#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>

#include <charconv>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "base/parse.hpp"

namespace shardwright {
namespace {

/// Each value of a file that a person may have edited also carries its place.
constexpr std::int64_t max_values_with_origins = 2'000'000;
constexpr std::size_t max_path_bytes = 200;

/// Where the string that opens at `start` closes; npos if it never does.
std::size_t closing_quote(std::string_view text, std::size_t start) {
  for (std::size_t at = start + 1; at < text.size(); at += text[at] == '\\' ? 2 : 1) {
    if (text[at] == '"') return at;
  }
  return std::string_view::npos;
}

/// Counts brackets and commas. What is not JSON is left for the parser to refuse.
void require_within(const JsonLimits& limits, std::string_view text, const std::string& name) {
  const auto refuse = [&](std::int64_t limit, std::string_view what) {
    throw Error(fmt::format("{} is past a limit", name),
                {.cause = fmt::format("it has more than {} {}", with_commas(limit), what)});
  };
  struct Level {
    bool is_list;
    std::int64_t size = 1;
  };
  std::vector<Level> open;
  std::int64_t values = 1;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      at = closing_quote(text, at);
      if (at == std::string_view::npos) return;
    } else if (c == '[' || c == '{') {
      if (std::ssize(open) == max_nesting) refuse(max_nesting, "levels of nesting");
      open.push_back({c == '['});
      ++values;
    } else if (c == ',' && !open.empty()) {
      Level& level = open.back();
      ++values;
      ++level.size;
      if (level.is_list && level.size > limits.list_items) refuse(limits.list_items, limits.items_noun);
      if (!level.is_list && open.size() > 1 && level.size > limits.inner_keys)
        refuse(limits.inner_keys, "entries in a table");
      // One more, for a header's metadata.
      if (!level.is_list && level.size > max_tensors + 1) refuse(max_tensors, "entries in a table");
    } else if ((c == ']' || c == '}') && !open.empty()) {
      open.pop_back();
    }
    if (values > limits.values) refuse(limits.values, "values");
  }
}

/// Builds Data from RapidJSON's events, which keeps the order of keys and shows repeated ones.
class Builder : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, Builder> {
 public:
  Builder(const std::string& name, bool by_hand) : name_(name), by_hand_(by_hand) {}

  Data parse(std::string_view text) {
    using namespace rapidjson;
    // Numbers come as text, because its own conversion is not exact.
    constexpr unsigned flags =
        kParseInsituFlag | kParseValidateEncodingFlag | kParseNumbersAsStringsFlag | kParseNanAndInfFlag;
    // Unless it works in place, RapidJSON 1.1 adds to a null pointer. A cut-off character is read to its full length.
    std::string copy(text.size() + 4, '\0');
    text.copy(copy.data(), text.size());
    InsituStringStream stream(copy.data());
    ParseResult outcome = Reader().Parse<flags>(stream, *this);
    // It takes a zero byte for the end.
    if (outcome && stream.Tell() < text.size()) outcome.Set(kParseErrorDocumentRootNotSingular, stream.Tell());
    if (outcome) return std::move(result_);
    const std::string_view before = text.substr(0, outcome.Offset());
    fail(fmt::format("at line {}, column {}: {}", 1 + std::ranges::count(before, '\n'),
                     before.size() - before.rfind('\n'), GetParseError_En(outcome.Code())));
  }

  bool Null() { return add({}); }
  bool Bool(bool value) { return add(value); }
  bool RawNumber(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    const auto reads_as = [&](auto& number) {
      return std::from_chars(text, text + size, number) == std::from_chars_result{text + size, {}};
    };
    if (std::int64_t whole = 0; reads_as(whole)) return add(whole);
    if (double real = 0; reads_as(real)) return add(real);
    fail(fmt::format("the number {} is out of range", std::string_view(text, size).substr(0, max_path_bytes)));
  }
  bool String(const char* text, rapidjson::SizeType size, bool /*copy*/) { return add(std::string(text, size)); }
  bool StartObject() { return open(true); }
  bool StartArray() { return open(false); }
  bool Key(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    open_.back().table.emplace_back(std::string(text, size), Data());
    return true;
  }
  bool EndArray(rapidjson::SizeType /*size*/) {
    Data::List list = std::move(open_.back().list);
    open_.pop_back();
    return add(std::move(list));
  }
  bool EndObject(rapidjson::SizeType /*size*/) {
    Data::Table table = std::move(open_.back().table);
    open_.pop_back();
    keys_.clear();
    for (const auto& entry : table) keys_.emplace_back(entry.first);
    std::ranges::sort(keys_);
    if (const auto twice = std::ranges::adjacent_find(keys_); twice != keys_.end()) {
      fail(fmt::format("the key \"{}\" appears twice", twice->substr(0, max_path_bytes)));
    }
    return add(std::move(table));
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
    open_.push_back({is_table});
    return true;
  }

  std::string origin() const {
    std::string path;
    for (const Open& level : open_) {
      path += level.is_table ? (path.empty() ? "" : ".") + level.table.back().first.substr(0, max_path_bytes)
                             : fmt::format("[{}]", level.list.size());
      if (path.size() > max_path_bytes) break;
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

Data parse_json(std::string_view text, const std::string& name, const JsonLimits& limits) {
  require_within(limits, text, name);
  return Builder(name, false).parse(text);
}

Data parse_json(std::string_view text, const std::string& name) { return parse_json(text, name, {}); }

Data parse_edited_json(std::string_view text, const std::string& name) {
  require_within({.values = max_values_with_origins}, text, name);
  return Builder(name, true).parse(text);
}

}  // namespace shardwright
