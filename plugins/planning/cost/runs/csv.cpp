#include "cost/runs/csv.hpp"

#include <fmt/format.h>

#include <boost/spirit/home/x3.hpp>
#include <charconv>
#include <cmath>
#include <optional>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

namespace shardwright::cost {
namespace {

constexpr std::size_t max_title_lines = 50;
constexpr std::size_t max_columns = 1024;
constexpr std::size_t max_cells = 2'000'000;

std::string trimmed(std::string_view text) {
  for (bool changed = true; changed;) {
    const std::size_t before = text.size();
    for (const std::string_view space : {" ", "\t", "\xC2\xA0"}) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
    changed = text.size() != before;
  }
  return std::string(text);
}

std::vector<std::string> names_in(const std::vector<std::string>& cells) {
  std::vector<std::string> names;
  for (const std::string& cell : cells) {
    std::ranges::replace_if(
        names.emplace_back(lower(trimmed(cell))), [](char c) { return c == ' ' || c == '-'; }, '_');
  }
  return names;
}

class Reader {
 public:
  Reader(std::string_view text, char separator, const std::string& file)
      : text_(text), separator_(separator), file_(file) {}

  bool is_done() const { return text_.empty(); }

  Csv::Row next() {
    namespace x3 = boost::spirit::x3;
    const auto opening = x3::omit[*x3::lit(' ')] >> '"';
    const auto quoted = opening >> *(~x3::char_('"') | '"' >> x3::char_('"')) >> '"';
    const auto bare = *(x3::char_ - separator_ - x3::eol);
    const char* at = text_.begin();
    const auto take = [&](const auto& parser, auto&... cell) { return x3::parse(at, text_.end(), parser, cell...); };
    Csv::Row row{line_, {}};
    do {
      if (row.cells.size() == max_columns) refuse(row, fmt::format("a row has more than {} cells", max_columns));
      std::string& cell = row.cells.emplace_back();
      if (take(&opening) && !take(quoted, cell)) refuse(row, "a quotation mark is never closed");
      std::erase(cell, '\r');
      const std::size_t quoted_bytes = cell.size();
      take(bare, cell);
      // What seemed to close it opens a cell of a later row.
      if (contains(cell, '\n') && !trimmed(cell.substr(quoted_bytes)).empty())
        refuse(row, "a quotation mark is never closed");
      line_ += std::ranges::count(cell, '\n');
    } while (take(x3::lit(separator_)));
    take(x3::eol);
    ++line_;
    text_ = {at, text_.end()};
    return row;
  }

 private:
  [[noreturn]] void refuse(const Csv::Row& row, const std::string& what) const {
    throw Error(what, {.where = fmt::format("{}:{}", file_, row.line)});
  }

  std::string_view text_;
  char separator_;
  const std::string& file_;
  std::size_t line_ = 1;
};

std::optional<double> plain_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  double value = 0;
  const auto [end, status] = std::from_chars(text.begin(), text.end(), value);
  return status == std::errc{} && end == text.end() && std::isfinite(value) ? std::optional(value) : std::nullopt;
}

/// Takes out `mark` if it stands before each three digits, as in 1,234,567.
std::string ungrouped(const std::string& text, std::string_view mark) {
  const std::size_t first = text.find(mark);
  if (first == 0 || first > 3 || text.front() == '0') return text;
  std::string digits = text.substr(0, first);
  std::size_t at = first;
  for (; text.compare(at, mark.size(), mark) == 0; at += mark.size() + 3) {
    const std::string group = text.substr(at + mark.size(), 3);
    if (group.size() != 3 || !is_digits(group)) return text;
    digits += group;
  }
  return at < text.size() && is_digits(text.substr(at, 1)) ? text : digits + text.substr(at);
}

}  // namespace

Csv::Csv(const std::filesystem::path& file, const std::vector<std::string>& landmarks) : file_(file) {
  const std::string text = read_text_file(file, max_bytes);
  const auto is_header = [&] {
    return std::ranges::all_of(landmarks, [&](const std::string& name) { return contains(names_, name); });
  };
  for (const char separator : {',', ';', '\t', '|'}) {
    Reader reader(text, separator_ = separator, file_);
    for (std::size_t line = 0; line < max_title_lines && !reader.is_done() && !is_header(); ++line)
      names_ = names_in((header_ = reader.next()).cells);
    if (!is_header()) continue;
    for (std::size_t c = 0; c < names_.size(); ++c) {
      if (!names_[c].empty() && column(names_[c]) != c)
        throw Error(fmt::format("two columns are named `{}`", names_[c]), {.where = place(header_)});
    }
    while (!reader.is_done()) {
      Row row = reader.next();
      while (!row.cells.empty() && trimmed(row.cells.back()).empty()) row.cells.pop_back();
      if (row.cells.size() > names_.size()) {
        throw Error(
            fmt::format("the row has {} cells, and the header {}", row.cells.size(), names_.size()),
            {.where = place(row), .works = fmt::format("quotation marks around a cell that holds `{}`", separator)});
      }
      if (row.cells.empty()) continue;
      if ((rows_.size() + 1) * names_.size() > max_cells)
        throw Error(fmt::format("the table has more than {} cells", with_commas(max_cells)), {.where = place(row)});
      row.cells.resize(names_.size());
      if (names_in(row.cells) != names_) rows_.push_back(std::move(row));
    }
    return;
  }
  throw Error(fmt::format("{} has no header", file_),
              {.works = "a line of column names, among them " + join(landmarks)});
}

std::size_t Csv::column(std::string_view name) const { return std::ranges::find(names_, name) - names_.begin(); }

std::string Csv::place(const Row& row) const { return fmt::format("{}:{}", file_, row.line); }

Data Csv::text(const Row& row, std::string_view name) const {
  const std::size_t c = column(name);
  const std::string cell = c < names_.size() ? trimmed(row.cells[c]) : "";
  static const std::vector<std::string> blanks{"", "-", "na", "n/a", "#n/a", "nan", "null"};
  Data value = contains(blanks, lower(cell)) ? Data() : Data(cell);
  value.set_origin(fmt::format("{} ({})", place(row), name));
  return value;
}

Data Csv::number(const Row& row, std::string_view name) const {
  Data cell = text(row, name);
  if (cell.is_null()) return cell;
  std::string digits = lower(cell.as_text());
  const double unit = digits.ends_with('k') ? 1024 : 1;
  if (unit > 1) digits.pop_back();
  for (const char* space : {" ", "'", "\xC2\xA0", "\xE2\x80\xAF"}) digits = ungrouped(digits, space);
  // A measurement's unit is in its column's name. The other columns hold counts, which have no decimals to confuse.
  const bool is_measured = name.ends_with("_s") || name.ends_with("_gib");
  if (!is_measured || (contains(digits, '.') && contains(digits, ','))) {
    digits = ungrouped(separator_ == ';' ? ungrouped(digits, ".") : digits, ",");
  } else if (separator_ == ',' && ungrouped(digits, ",") != digits) {
    throw Error(fmt::format("`{}` could be either of two numbers", cell.as_text()),
                {.where = cell.origin(), .works = "a decimal point, and no mark between thousands"});
  }
  std::ranges::replace(digits, ',', '.');
  const std::optional<double> value = plain_number(digits);
  if (!value || std::abs(*value) > 1e12) {
    throw Error(fmt::format("`{}` is not a number", cell.as_text()),
                {.where = cell.origin(),
                 .works = is_measured ? "a number such as 1.25, or an empty cell" : "a count such as 4096 or 4k"});
  }
  const double scaled = unit * *value;
  Data number = scaled == std::floor(scaled) ? Data(static_cast<std::int64_t>(scaled)) : Data(scaled);
  number.set_origin(cell.origin());
  return number;
}

std::string Csv::line_of(const std::vector<std::string>& cells) const {
  std::vector<std::string> written;
  for (std::string cell : cells) {
    const std::string start = trimmed(cell);
    if (start.size() > 1 && start.find_first_of("=+-@") == 0 && !plain_number(start)) cell.insert(0, "'");
    if (cell.find_first_of(std::string{'"', '\n', separator_}) != std::string::npos)
      cell = '"' + join(split(cell, '"'), "\"\"") + '"';
    written.push_back(std::move(cell));
  }
  return join(written, std::string(1, separator_)) + "\n";
}

std::string Csv::decimal(double value) const {
  std::string text = fmt::format("{:.6g}", value);
  if (separator_ == ';') std::ranges::replace(text, '.', ',');
  return text;
}

}  // namespace shardwright::cost
