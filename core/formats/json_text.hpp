// JSON written straight to text. Headers may list 400,000 shards, and building Data for each would take longer than
// copying them.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <shardwright/data.hpp>
#include <shardwright/error.hpp>
#include <string>

#include "base/text.hpp"

namespace shardwright {

class JsonText {
 public:
  JsonText& operator<<(std::string_view literal) {
    text_.append(literal);
    return *this;
  }

  JsonText& operator<<(std::int64_t number) {
    std::array<char, 20> digits{};
    text_.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
    return *this;
  }

  /// Starts the next item of a list, or entry of a table.
  JsonText& next() {
    if (text_.back() != '[' && text_.back() != '{') text_ += ',';
    return *this;
  }

  JsonText& key(std::string_view name) {
    const auto is_plain = [](unsigned char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
    if (std::ranges::all_of(name, is_plain)) return next() << "\"" << name << "\":";
    if (!is_utf8(name))
      throw Error("the name " + std::string(name) + " is not UTF-8, so no header can hold it",
                  {.works = "a [[rename]]"});
    return next() << Data(name).json() << ":";
  }

  std::string take() && { return std::move(text_); }

 private:
  std::string text_;
};

}  // namespace shardwright
