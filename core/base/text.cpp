#include <fmt/format.h>
#include <fmt/ranges.h>
#include <utf8.h>

#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// Counts an exchange of two neighbouring letters as one edit.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> older(b.size() + 1);
  std::vector<std::size_t> old(b.size() + 1);
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (std::size_t i = 1; i <= a.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) row[j] = std::min(row[j], older[j - 2] + 1);
    }
  }
  return row.back();
}

std::size_t display_width(std::string_view text) {
  return static_cast<std::size_t>(std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; }));
}

bool is_index(std::string_view name) { return is_digits(name) && name.size() <= 9; }

std::string without_spaces(std::string text) {
  std::erase(text, ' ');
  return text;
}

}  // namespace

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> words;
  for (;;) {
    const std::size_t end = text.find(separator);
    words.emplace_back(text.substr(0, end));
    if (end == std::string_view::npos) return words;
    text.remove_prefix(end + 1);
  }
}

std::string join(const std::vector<std::string>& words, std::string_view separator) {
  return fmt::format("{}", fmt::join(words, separator));
}

std::string lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

bool is_digits(std::string_view text) { return !text.empty() && std::ranges::all_of(text, is_digit); }

bool is_utf8(std::string_view text) { return utf8::is_valid(text.begin(), text.end()); }

std::string one_line(std::string_view name) {
  return contains(name, '\n') ? join(split(name, '\n'), "\\n") : std::string(name);
}

std::string as_markup(std::string_view text) {
  std::string out;
  for (const char c : text) {
    const bool is_markup = c == '<' || c == '>' || c == '&';
    out += is_markup ? fmt::format("&#{};", int{c})
                     : std::string(1, static_cast<unsigned char>(c) < 0x20 && c != '\n' ? ' ' : c);
    if (out.ends_with("\xEF\xBF\xBE") || out.ends_with("\xEF\xBF\xBF")) out.back() = '\xBD';
  }
  return out;
}

bool natural_less(std::string_view a, std::string_view b) {
  const auto digits_at = [](std::string_view text, std::size_t at) {
    std::size_t end = at;
    while (end < text.size() && is_digit(text[end])) ++end;
    return text.substr(at, end - at);
  };
  for (std::size_t i = 0; i < a.size() && i < b.size();) {
    if (is_digit(a[i]) && is_digit(b[i])) {
      const std::string_view x = digits_at(a, i);
      const std::string_view y = digits_at(b, i);
      if (x != y) return x.size() != y.size() ? x.size() < y.size() : x < y;
      i += x.size();
    } else if (a[i] != b[i]) {
      return static_cast<unsigned char>(a[i]) < static_cast<unsigned char>(b[i]);
    } else {
      ++i;
    }
  }
  return a.size() < b.size();
}

std::string nearest(std::string_view word, const std::vector<std::string>& candidates) {
  constexpr std::size_t longest = 200;
  const std::string wanted = lower(word.substr(0, longest));
  std::string best;
  std::size_t least = std::max<std::size_t>(1, wanted.size() / 3) + 1;
  for (const std::string& candidate : candidates) {
    const std::string other = lower(std::string_view(candidate).substr(0, longest));
    std::size_t distance = edit_distance(wanted, other);
    // "column" means "col", however far apart they are.
    const bool abbreviates =
        std::min(wanted.size(), other.size()) >= 3 && (wanted.starts_with(other) || other.starts_with(wanted));
    if (abbreviates && best.empty()) distance = std::min(distance, least - 1);
    // Of two that are equally far, the one that starts in the same way is the likelier.
    const bool breaks_tie = distance == least && !best.empty() && wanted.starts_with(other.substr(0, 1)) &&
                            !wanted.starts_with(best.front());
    if (distance < least || breaks_tie) {
      least = distance;
      best = candidate;
    }
  }
  return best;
}

std::string suggest(std::string_view word, const std::vector<std::string>& candidates) {
  if (candidates.empty()) return {};
  const std::string close = nearest(word, candidates);
  const std::string all = some_of(candidates, 24);
  return close.empty() ? all : fmt::format("did you mean `{}`? There are: {}", close, all);
}

std::string some_of(const std::vector<std::string>& words, std::size_t most) {
  if (words.size() <= most + 1) return one_line(join(words));
  return one_line(fmt::format("{} and {} more", fmt::join(words.begin(), words.begin() + std::ptrdiff_t(most), ", "),
                              words.size() - most));
}

std::string plural(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", with_commas(count), noun, count == 1 ? "" : "s");
}

std::string with_commas(std::int64_t number) {
  std::string text = std::to_string(number);
  for (auto at = std::ssize(text) - 3; at > (number < 0 ? 1 : 0); at -= 3) text.insert(text.begin() + at, ',');
  return text;
}

std::string human_bytes(std::int64_t bytes) {
  constexpr std::array units{"kB", "MB", "GB", "TB", "PB", "EB"};
  if (bytes < 1000) return fmt::format("{} B", bytes);
  auto value = static_cast<double>(bytes) / 1000;
  std::size_t unit = 0;
  for (; value >= 999.5; ++unit) value /= 1000;
  const int decimals = (value < 99.95 ? 1 : 0) + (value < 9.995 ? 1 : 0);
  return fmt::format("{:.{}f} {}", value, decimals, units.at(unit));
}

std::string bracketed(const std::vector<std::int64_t>& numbers) {
  return fmt::format("[{}]", fmt::join(numbers, ", "));
}

std::string number_ranges(const std::vector<std::int64_t>& numbers) {
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(numbers[first])
                                 : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return join(runs);
}

std::string without_numbers(std::string_view path) {
  std::vector<std::string> names = split(path, '.');
  std::ranges::replace_if(names, is_index, "*");
  return join(names, ".");
}

std::vector<std::string> fold_numbered(const std::vector<std::string>& paths) {
  struct Group {
    std::vector<std::string> names;
    std::map<std::size_t, std::set<std::int64_t>> numbers;
  };
  std::vector<Group> groups;
  std::map<std::string, std::size_t> by_form;
  for (const std::string& path : paths) {
    const std::vector<std::string> names = split(path, '.');
    const auto [entry, is_new] = by_form.emplace(without_numbers(path), groups.size());
    if (is_new) groups.push_back({names, {}});
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (is_index(names[i])) groups[entry->second].numbers[i].insert(std::stoll(names[i]));
    }
  }
  std::vector<std::string> folded;
  for (Group& group : groups) {
    for (const auto& [position, numbers] : group.numbers) {
      if (numbers.size() == 1) continue;
      group.names[position] = "{" + without_spaces(number_ranges({numbers.begin(), numbers.end()})) + "}";
    }
    folded.push_back(join(group.names, "."));
  }
  return folded;
}

std::string aligned(const std::vector<std::vector<std::string>>& rows, std::string_view indent) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::max(widths[i], display_width(row[i]));
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line(indent);
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += one_line(row[i]);
      if (i + 1 < row.size() && widths[i] > 0) line.append(widths[i] + 2 - display_width(row[i]), ' ');
    }
    line.erase(line.find_last_not_of(' ') + 1);
    text += line + '\n';
  }
  return text;
}

double number_within(const Data& value, double least, double most) {
  if (value.as_real() >= least && value.as_real() <= most) return value.as_real();
  throw Error(fmt::format("{} is out of range", value.as_real()),
              {.where = value.origin(), .works = fmt::format("a number from {} to {}", least, most)});
}

std::int64_t parse_bytes(const Data& size) {
  if (size.is_int()) return size.as_count();
  const std::string text = lower(without_spaces(size.is_text() ? size.as_text() : size.json()));
  double number = 0;
  const auto [rest, status] = std::from_chars(text.data(), text.data() + text.size(), number);
  std::string_view unit(rest);
  if (unit.ends_with('b')) unit.remove_suffix(1);
  const bool binary = unit.size() == 2 && unit.ends_with('i');
  const std::size_t power = unit.empty() ? 0 : std::string_view("kmgtp").find(unit.front()) + 1;
  const double bytes = number * std::pow(binary ? 1024.0 : 1000.0, static_cast<double>(power));
  const bool known_unit = unit.empty() || (power > 0 && (unit.size() == 1 || binary));
  if (status != std::errc{} || !known_unit || !(bytes >= 1 && bytes < 9e18)) {
    throw Error(fmt::format("{} is not a size", size.json()),
                {.where = size.origin(), .works = "a number of bytes, or a size such as 500MB, 5GB or 1.5GiB"});
  }
  return std::llround(bytes);
}

std::vector<std::int64_t> parse_number_ranges(const Data& ranges, std::int64_t limit) {
  std::vector<std::string> runs;
  for (const Data& item : ranges.is_list() ? ranges.as_list() : Data::List(1, ranges)) {
    for (std::string& run : split(item.is_text() ? item.as_text() : item.json(), ','))
      runs.push_back(without_spaces(std::move(run)));
  }
  std::set<std::int64_t> numbers;
  for (const std::string& run : runs) {
    const std::vector<std::string> ends = split(run, '-');
    const bool readable = ends.size() <= 2 && std::ranges::all_of(ends, is_index);
    if (!readable || std::stoll(ends.front()) > std::stoll(ends.back()) || std::stoll(ends.back()) >= limit) {
      throw Error(fmt::format("`{}` is not a range within 0-{}", run, limit - 1),
                  {.where = ranges.origin(), .works = "numbers and ranges, such as 0-3,7"});
    }
    for (std::int64_t n = std::stoll(ends.front()), last = std::stoll(ends.back()); n <= last; ++n) numbers.insert(n);
  }
  if (numbers.empty())
    throw Error("the list is empty", {.where = ranges.origin(), .works = "numbers and ranges, such as 0-3,7"});
  return {numbers.begin(), numbers.end()};
}

}  // namespace shardwright
