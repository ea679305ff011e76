#include "model/functions.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <shardwright/error.hpp>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

using Arguments = const Data::List&;

/// A text is a list of its characters.
Data::List items_in(const Data& sequence) {
  if (!sequence.is_text()) return sequence.as_list();
  Data::List characters;
  for (const char character : sequence.as_text()) characters.emplace_back(std::string(1, character));
  return characters;
}

Data as_integer(double whole, const Data& source) {
  if (!(std::abs(whole) < 0x1p62)) throw Error("the number is too large", {.where = source.origin()});
  return static_cast<std::int64_t>(whole);
}

Data length_of(Arguments a) { return a[0].is_table() ? a[0].as_table().size() : items_in(a[0]).size(); }

/// An item in a list, or a piece of a text.
Data has_within(Arguments a) {
  return a[0].is_text() ? a[0].as_text().find(a[1].as_text()) != std::string::npos : contains(a[0].as_list(), a[1]);
}

/// As Python's: an end may count from the back, or lie outside.
Data stretch_of(Arguments a) {
  const Data::List items = items_in(a[0]);
  const std::int64_t size = std::ssize(items);
  const auto place = [&](const Data& end) {
    return std::clamp<std::int64_t>(end.as_int() < 0 ? end.as_int() + size : end.as_int(), 0, size);
  };
  return Data::List(items.begin() + place(a[1]), items.begin() + std::max(place(a[1]), place(a[2])));
}

Data place_of(Arguments a, bool is_last) {
  const Data::List items = items_in(a[0]);
  Data place;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (items[i] == a[1] && (is_last || place.is_null())) place = i;
  }
  return place;
}

/// Below which the share p of a standard normal distribution lies.
Data normal_quantile(Arguments a) {
  const double share = a[0].as_real();
  if (!(share > 0 && share < 1)) throw Error("a share must lie between 0 and 1", {.where = a[0].origin()});
  double x = 0;
  for (int bit = 4; bit > -56; --bit) x += std::ldexp(std::erfc(-x / std::sqrt(2.0)) / 2 < share ? 1 : -1, bit);
  return x;
}

/// The numbers in rising order, each once.
Data distinct_numbers(Arguments a) {
  std::vector<std::int64_t> numbers = a[0].as_ints();
  std::ranges::sort(numbers);
  numbers.erase(std::ranges::unique(numbers).begin(), numbers.end());
  return numbers;
}

/// Each once.
Data keys_of_entries(Arguments a) {
  Data::List keys;
  for (const auto& entry : a[0].as_table()) {
    for (const auto& inner : entry.second.as_table()) {
      if (!contains(keys, Data(inner.first))) keys.emplace_back(inner.first);
    }
  }
  return keys;
}

/// JSON's keys are texts, so a number finds the key that spells it, with or without zeros in front.
Data numbered_entry(const Data& table, std::int64_t number) {
  for (const auto& [key, value] : table.as_table()) {
    if (!key.empty() && key.substr(std::min(key.find_first_not_of('0'), key.size() - 1)) == std::to_string(number))
      return value;
  }
  return {};
}

struct Builtin {
  std::string_view name;
  std::string_view arguments;
  Data (*compute)(Arguments);
  /// How many of the first arguments may be absent.
  std::size_t optional = 0;
};

constexpr std::array builtins{
    Builtin{"sqrt", "x", [](Arguments a) -> Data { return std::sqrt(a[0].as_real()); }},
    Builtin{"log", "x", [](Arguments a) -> Data { return std::log(a[0].as_real()); }},
    Builtin{"exp", "x", [](Arguments a) -> Data { return std::exp(a[0].as_real()); }},
    Builtin{"pow", "x, y", [](Arguments a) -> Data { return std::pow(a[0].as_real(), a[1].as_real()); }},
    Builtin{"normal_quantile", "p", normal_quantile},
    Builtin{"floor", "x", [](Arguments a) { return as_integer(std::floor(a[0].as_real()), a[0]); }},
    Builtin{"ceil", "x", [](Arguments a) { return as_integer(std::ceil(a[0].as_real()), a[0]); }},
    Builtin{"min", "a, b", [](Arguments a) { return a[1].as_real() < a[0].as_real() ? a[1] : a[0]; }},
    Builtin{"max", "a, b", [](Arguments a) { return a[1].as_real() > a[0].as_real() ? a[1] : a[0]; }},
    Builtin{"contains", "list, x", has_within, 1},
    Builtin{"count", "list, x", [](Arguments a) -> Data { return std::ranges::count(items_in(a[0]), a[1]); }, 1},
    Builtin{"first", "list, x", [](Arguments a) { return place_of(a, false); }, 1},
    Builtin{"last", "list, x", [](Arguments a) { return place_of(a, true); }, 1},
    Builtin{"length", "list", length_of, 1},
    Builtin{"slice", "list, begin, end", stretch_of, 1},
    Builtin{"is_list", "x", [](Arguments a) -> Data { return a[0].is_list(); }, 1},
    Builtin{"distinct", "list", distinct_numbers, 1},
    Builtin{"inner_keys", "table", keys_of_entries, 1},
    Builtin{"merged", "a, b", [](Arguments a) { return overlaid(a[0].as_table(), a[1].as_table()); }, 2},
};

}  // namespace

std::optional<Data> call_function(const std::string& name, const Data::List& arguments) {
  const auto* found = std::ranges::find(builtins, name, &Builtin::name);
  if (found == builtins.end() || std::ranges::count(found->arguments, ',') + 1 != std::ssize(arguments))
    return std::nullopt;
  return found->compute(arguments);
}

bool takes_absent(const std::string& name, std::size_t argument) {
  const auto* found = std::ranges::find(builtins, name, &Builtin::name);
  return found != builtins.end() && argument < found->optional;
}

std::string function_forms() {
  std::vector<std::string> forms;
  forms.reserve(builtins.size());
  for (const Builtin& one : builtins) forms.push_back(fmt::format("{}({})", one.name, one.arguments));
  return join(forms);
}

Data item_of(const Data& sequence, const Data& index) {
  if (sequence.is_table()) return index.is_int() ? numbered_entry(sequence, index.as_int()) : sequence[index.as_text()];
  const std::int64_t size = sequence.is_text() ? std::ssize(sequence.as_text()) : std::ssize(sequence.as_list());
  const std::int64_t at = index.as_int();
  if (at >= size || at < -size) throw Error(fmt::format("the list has no item {}", at), {.where = sequence.origin()});
  const auto place = static_cast<std::size_t>(at < 0 ? at + size : at);
  return sequence.is_text() ? Data(sequence.as_text().substr(place, 1)) : sequence.as_list()[place];
}

}  // namespace shardwright
