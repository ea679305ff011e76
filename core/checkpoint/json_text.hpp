// JSON written straight to text. Headers may list 400,000 shards, and building Data for each would take longer than
// copying them.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <shardwright/data.hpp>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <string>

namespace shardwright {

/// Whether JSON holds it in a string as it is.
inline bool is_plain(char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; }

/// How many plain characters `text` starts with.
inline std::size_t plain_size(std::string_view text) {
  return static_cast<std::size_t>(std::ranges::find_if(text, [](char c) { return !is_plain(c); }) - text.begin());
}

/// What to_hex() gives, without allocating.
class HexDigits {
 public:
  explicit HexDigits(std::uint64_t number) {
    for (auto digit = digits_.rbegin(); digit != digits_.rend(); number /= 16)
      *digit++ = "0123456789abcdef"[number % 16];
  }

  operator std::string_view() const { return {digits_.data(), digits_.size()}; }

 private:
  std::array<char, 16> digits_{};
};

/// `text` as it stands between JSON's quotes. It lies in `spare` if it needed any escape.
inline std::string_view escaped(std::string_view text, std::string& spare) {
  if (plain_size(text) == text.size()) return text;
  if (!is_utf8(text))
    throw Error("the name " + std::string(text) + " is not UTF-8, so no header can hold it", {.works = "a [[rename]]"});
  spare = Data(text).json();
  return std::string_view(spare).substr(1, spare.size() - 2);
}

class JsonText {
 public:
  /// Where only the size is wanted, nothing need be kept.
  enum class Keeps : std::uint8_t { text, size };

  explicit JsonText(Keeps keeps = Keeps::text) : keeps_(keeps) {}

  [[gnu::always_inline]] JsonText& operator<<(std::string_view literal) {
    if (literal.empty()) return *this;
    if (keeps_ == Keeps::text) std::memcpy(room(literal.size()), literal.data(), literal.size());
    size_ += literal.size();
    last_ = literal.back();
    return *this;
  }

  /// The same for the inside of a string, which is not looked at if only the size is kept.
  JsonText& add_name(std::string_view name) {
    if (keeps_ == Keeps::text) return *this << name;
    size_ += name.size();
    return *this;
  }

  JsonText& operator<<(std::int64_t number) {
    constexpr std::size_t most_digits = 20;
    std::array<char, most_digits> unkept;
    char* start = keeps_ == Keeps::text ? room(most_digits) : unkept.data();
    size_ += static_cast<std::size_t>(std::to_chars(start, start + most_digits, number).ptr - start);
    last_ = '0';
    return *this;
  }

  /// Starts the next item of a list, or entry of a table.
  JsonText& next() { return last_ == '[' || last_ == '{' ? *this : *this << ","; }

  /// With what was dropped.
  std::int64_t size() const { return static_cast<std::int64_t>(dropped_ + size_); }
  /// Empty if only the size is kept.
  std::string_view text() const { return std::string_view(buffer_).substr(0, size_); }
  std::string take() && {
    buffer_.resize(size_);
    return std::move(buffer_);
  }

  void reserve(std::size_t bytes) { buffer_.resize(std::max(buffer_.size(), bytes)); }
  /// Forgets the start of text(), once that is written.
  void drop(std::size_t bytes) {
    std::memmove(buffer_.data(), buffer_.data() + bytes, size_ - bytes);
    size_ -= bytes;
    dropped_ += bytes;
  }

 private:
  [[gnu::always_inline]] char* room(std::size_t bytes) {
    if (size_ + bytes > buffer_.size()) [[unlikely]]
      buffer_.resize(2 * (size_ + bytes));
    return buffer_.data() + size_;
  }

  Keeps keeps_;
  std::string buffer_;
  std::size_t size_ = 0;
  std::size_t dropped_ = 0;
  char last_ = '{';
};

}  // namespace shardwright
