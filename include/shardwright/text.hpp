// Words and numbers for messages, and reading them as people type them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <shardwright/data.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

SHARDWRIGHT_API std::vector<std::string> split(std::string_view text, char separator);
SHARDWRIGHT_API std::string join(const std::vector<std::string>& words, std::string_view separator = ", ");
SHARDWRIGHT_API std::string lower(std::string_view text);
SHARDWRIGHT_API bool is_digits(std::string_view text);

SHARDWRIGHT_API bool is_utf8(std::string_view text);
/// A name that cannot start a line of its own in a listing.
SHARDWRIGHT_API std::string one_line(std::string_view name);
/// For the text between tags. What XML forbids is replaced: control characters, U+FFFE and U+FFFF.
SHARDWRIGHT_API std::string as_markup(std::string_view text);

template <class Container, class T>
bool contains(const Container& container, const T& value) {
  return std::find(container.begin(), container.end(), value) != container.end();
}

/// Orders runs of digits by value, so that layer 2 comes before layer 10.
SHARDWRIGHT_API bool natural_less(std::string_view a, std::string_view b);

/// The candidate closest to `word`, or "" if none is close.
SHARDWRIGHT_API std::string nearest(std::string_view word, const std::vector<std::string>& candidates);
/// "did you mean `x`?" if a candidate is close, then the candidates.
SHARDWRIGHT_API std::string suggest(std::string_view word, const std::vector<std::string>& candidates);

/// "a, b, c and 4 more"
SHARDWRIGHT_API std::string some_of(const std::vector<std::string>& words, std::size_t most = 3);
/// "1 rank", "2 ranks"
SHARDWRIGHT_API std::string plural(std::int64_t count, std::string_view noun);
/// "124,439,808"
SHARDWRIGHT_API std::string with_commas(std::int64_t number);
/// "1.97 GB"
SHARDWRIGHT_API std::string human_bytes(std::int64_t bytes);
/// "[768, 2304]"
SHARDWRIGHT_API std::string bracketed(const std::vector<std::int64_t>& numbers);
/// "0-3, 7", from ascending numbers.
SHARDWRIGHT_API std::string number_ranges(const std::vector<std::int64_t>& numbers);
/// Paths that differ only in their numbers become one: "h.{0-11}.attn".
SHARDWRIGHT_API std::vector<std::string> fold_numbered(const std::vector<std::string>& paths);
/// The path with each number replaced by `*`.
SHARDWRIGHT_API std::string without_numbers(std::string_view path);

/// Rows of cells, padded so that the columns line up.
SHARDWRIGHT_API std::string aligned(const std::vector<std::vector<std::string>>& rows, std::string_view indent = "");

/// Throws for a number outside the range, ends included.
SHARDWRIGHT_API double number_within(const Data& value, double least, double most);
/// A count of bytes, or text such as "5GB" or "1.5 GiB".
SHARDWRIGHT_API std::int64_t parse_bytes(const Data& size);
/// A number, a list of numbers, or text such as "0-3,7": the numbers, ascending. Each must be below `limit`.
SHARDWRIGHT_API std::vector<std::int64_t> parse_number_ranges(const Data& ranges, std::int64_t limit);

}  // namespace shardwright
