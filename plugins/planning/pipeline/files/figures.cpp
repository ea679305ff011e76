#include "pipeline/files/figures.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <map>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright::pipeline {
namespace {

constexpr double max_figure = 1e15;
constexpr double max_whole = 1e9;

double checked_figure(double figure, const Data& source) {
  if (figure >= 0 && figure <= max_figure) return figure;
  throw Error(fmt::format("{} is {}", source.json(), figure < 0 ? "negative" : "not a usable figure"),
              {.where = source.origin(), .works = "a number from 0 to 1e15"});
}

}  // namespace

double figure_from(const Data& value) { return checked_figure(value.as_real(), value); }

double megabytes_from(const Data& size) {
  if (!size.is_text()) return figure_from(size);
  static const std::map<std::string_view, double> units{{"", 1},       {"m", 1},    {"mb", 1},
                                                        {"mib", 1},    {"g", 1000}, {"gb", 1000},
                                                        {"gib", 1024}, {"tb", 1e6}, {"tib", 1024 * 1024}};
  std::string text = lower(size.as_text());
  std::erase(text, ' ');
  double number = 0;
  const auto [unit, status] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (status != std::errc{} || !units.contains(unit)) {
    throw Error(fmt::format("{} is not a size", size.json()),
                {.where = size.origin(), .works = "a number of MB, or a size such as 56000MB, 80GB or 64GiB"});
  }
  return checked_figure(number * units.at(unit), size);
}

std::int64_t whole_from(const Data& value) {
  const double number = value.as_real();
  if (number == std::floor(number) && std::abs(number) <= max_whole) return static_cast<std::int64_t>(number);
  throw Error(fmt::format("expected a whole number up to a billion, found {}", value.json()),
              {.where = value.origin()});
}

std::int64_t count_from(const Data& value, std::int64_t least) {
  Data whole = whole_from(value);
  whole.set_origin(value.origin());
  return whole.as_count(least);
}

}  // namespace shardwright::pipeline
