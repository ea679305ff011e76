// Words and numbers for messages, and reading them as people type them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <shardwright/data.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& words, std::string_view separator = ", ");
std::string lower(std::string_view text);
bool is_digits(std::string_view text);

/// The bytes of the UTF-8 character that `text` starts with; 0 if it starts with none.
std::size_t character_length(std::string_view text);
bool is_utf8(std::string_view text);
/// A name that cannot start a line of its own in a listing.
std::string one_line(std::string_view name);
/// For the text between tags. What XML forbids is replaced: control characters, U+FFFE and U+FFFF.
std::string as_markup(std::string_view text);

template <class Container, class T>
bool contains(const Container& container, const T& value) {
  return std::find(container.begin(), container.end(), value) != container.end();
}

/// Orders runs of digits by value, so that layer 2 comes before layer 10.
bool natural_less(std::string_view a, std::string_view b);

/// The candidate closest to `word`, or "" if none is close.
std::string nearest(std::string_view word, const std::vector<std::string>& candidates);
/// "did you mean `x`?" if a candidate is close, then the candidates.
std::string suggest(std::string_view word, const std::vector<std::string>& candidates);

/// "a, b, c and 4 more"
std::string some_of(const std::vector<std::string>& words, std::size_t most = 3);
/// "1 rank", "2 ranks"
std::string plural(std::int64_t count, std::string_view noun);
/// "124,439,808"
std::string with_commas(std::int64_t number);
/// "1.97 GB"
std::string human_bytes(std::int64_t bytes);
/// "[768, 2304]"
std::string bracketed(const std::vector<std::int64_t>& numbers);
/// "0-3, 7", from ascending numbers.
std::string number_ranges(const std::vector<std::int64_t>& numbers);
/// Paths that differ only in their numbers become one: "h.{0-11}.attn".
std::vector<std::string> fold_numbered(const std::vector<std::string>& paths);
/// The path with each number replaced by `*`.
std::string without_numbers(std::string_view path);

/// Rows of cells, padded so that the columns line up.
std::string aligned(const std::vector<std::vector<std::string>>& rows, std::string_view indent = "");

/// Throws for a number outside the range, ends included.
double number_within(const Data& value, double least, double most);
/// A count of bytes, or text such as "5GB" or "1.5 GiB".
std::int64_t parse_bytes(const Data& size);
/// A number, a list of numbers, or text such as "0-3,7": the numbers, ascending. Each must be below `limit`.
std::vector<std::int64_t> parse_number_ranges(const Data& ranges, std::int64_t limit);

}  // namespace shardwright
