#include <fmt/format.h>

#include <cmath>
#include <shardwright/data.hpp>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

void write_text(std::string& out, std::string_view text) {
  out += '"';
  const auto needs_escape = [](unsigned char c) { return c == '"' || c == '\\' || c < ' '; };
  for (const auto* at = text.begin(); at != text.end(); ++at) {
    const auto* end = std::find_if(at, text.end(), needs_escape);
    out.append(at, end);
    if (end == text.end()) break;
    at = end;
    out += '\\';
    if (*at == '"' || *at == '\\') {
      out += *at;
    } else {
      out += *at == '\n' ? "n" : fmt::format("u{:04x}", int{*at});
    }
  }
  out += '"';
}

/// As Python's json does, so that a config.json written back means what it meant.
std::string real_text(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "Infinity" : "-Infinity";
  const std::string text = fmt::format("{}", value);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

void write(std::string& out, const Data& data, int indent, int depth) {
  const auto new_line = [&](int level) {
    if (indent > 0) out.append("\n").append(static_cast<std::size_t>(indent) * std::size_t(level), ' ');
  };
  if (data.is_table()) {
    out += '{';
    for (const auto& [key, value] : data.as_table()) {
      if (&value != &data.as_table().front().second) out += ',';
      new_line(depth + 1);
      write_text(out, key);
      out += indent > 0 ? ": " : ":";
      write(out, value, indent, depth + 1);
    }
    if (!data.as_table().empty()) new_line(depth);
    out += '}';
  } else if (data.is_list()) {
    const Data::List& items = data.as_list();
    const bool one_line = std::ranges::none_of(items, [](const Data& d) { return d.is_table() || d.is_list(); });
    out += '[';
    for (const Data& item : items) {
      if (&item != items.data()) out += one_line && indent > 0 ? ", " : ",";
      if (!one_line) new_line(depth + 1);
      write(out, item, indent, depth + 1);
    }
    if (!one_line) new_line(depth);
    out += ']';
  } else if (data.is_text()) {
    write_text(out, data.as_text());
  } else if (data.is_number()) {
    out += data.is_int() ? std::to_string(data.as_int()) : real_text(data.as_real());
  } else if (data.is_bool()) {
    out += data.as_bool() ? "true" : "false";
  } else {
    out += "null";
  }
}

std::string found(const Data& data) {
  if (data.is_null()) return "nothing";
  if (data.is_table()) return "a table";
  if (data.is_list()) return "a list";
  return data.json().substr(0, 80);
}

}  // namespace

Data::Data() = default;
Data::Data(bool value) : value_(value) {}
Data::Data(std::int64_t value) : value_(value) {}
Data::Data(double value) : value_(value) {}
Data::Data(std::string value) : value_(std::move(value)) {}
Data::Data(std::string_view value) : value_(std::string(value)) {}
Data::Data(const char* value) : value_(std::string(value)) {}
Data::Data(List value) : value_(std::move(value)) {}
Data::Data(Table value) : value_(std::move(value)) {}
Data::Data(std::initializer_list<Entry> entries) : value_(Table(entries)) {}
// Not the variant's own copy, which in libstdc++ 12 destroys a value that it never made if an allocation fails.
Data::Data(const Data& other)
    : value_(std::visit([](const auto& value) { return decltype(value_)(value); }, other.value_)),
      origin_(other.origin_) {}
Data::Data(Data&&) noexcept = default;
Data& Data::operator=(const Data& other) { return *this = Data(other); }
Data& Data::operator=(Data&&) noexcept = default;
Data::~Data() = default;

template <class T>
const T& Data::expect(std::string_view kind) const {
  if (const T* value = std::get_if<T>(&value_)) return *value;
  throw Error(fmt::format("expected {}, found {}", kind, found(*this)), {.where = origin()});
}

bool Data::as_bool() const { return expect<bool>("true or false"); }
std::int64_t Data::as_int() const { return expect<std::int64_t>("a whole number"); }
double Data::as_real() const { return is_int() ? static_cast<double>(as_int()) : expect<double>("a number"); }
const std::string& Data::as_text() const { return expect<std::string>("text in quotes"); }

std::int64_t Data::as_count(std::int64_t least) const {
  if (as_int() >= least) return as_int();
  throw Error(fmt::format("expected {} or more, found {}", least, as_int()), {.where = origin()});
}

const Data::List& Data::as_list() const {
  static const List empty;
  return is_null() ? empty : expect<List>("a list");
}

const Data::Table& Data::as_table() const {
  static const Table empty;
  return is_null() ? empty : expect<Table>("a table");
}

std::vector<std::int64_t> Data::as_ints() const {
  std::vector<std::int64_t> values;
  for (const Data& item : as_list()) values.push_back(item.as_int());
  return values;
}

std::vector<std::string> Data::as_texts() const {
  std::vector<std::string> values;
  for (const Data& item : as_list()) values.push_back(item.as_text());
  return values;
}

const Data& Data::operator[](std::string_view key) const {
  static const Data null;
  for (const auto& [name, value] : as_table()) {
    if (name == key) return value;
  }
  return null;
}

const Data& Data::at(std::string_view key) const {
  const Data& value = (*this)[key];
  if (value.is_null()) throw Error(fmt::format("`{}` is missing", key), {.where = origin()});
  return value;
}

bool Data::flag(std::string_view key, bool otherwise) const { return has(key) ? at(key).as_bool() : otherwise; }

std::int64_t Data::integer(std::string_view key, std::int64_t otherwise) const {
  return has(key) ? at(key).as_int() : otherwise;
}

double Data::real(std::string_view key, double otherwise) const { return has(key) ? at(key).as_real() : otherwise; }

std::string Data::text(std::string_view key, std::string_view otherwise) const {
  return has(key) ? at(key).as_text() : std::string(otherwise);
}

Data& Data::set(std::string_view key, Data value) {
  if (is_null()) value_ = Table{};
  expect<Table>("a table");
  auto& table = std::get<Table>(value_);
  for (auto& [name, old] : table) {
    if (name == key) return old = std::move(value);
  }
  return table.emplace_back(key, std::move(value)).second;
}

void Data::push(Data value) {
  if (is_null()) value_ = List{};
  expect<List>("a list");
  std::get<List>(value_).push_back(std::move(value));
}

void Data::allow_only(const std::vector<std::string>& known) const {
  for (const auto& [key, value] : as_table()) {
    if (contains(known, key)) continue;
    throw Error(fmt::format("unknown key `{}`", key), {.where = value.origin_ ? value.origin() : origin(),
                                                       .works = known.empty() ? "no keys here" : suggest(key, known)});
  }
}

std::string Data::origin() const { return origin_ ? *origin_ : std::string(); }
void Data::set_origin(std::string origin) { origin_ = std::make_shared<const std::string>(std::move(origin)); }

std::string Data::json(int indent) const {
  std::string out;
  write(out, *this, indent, 0);
  return out;
}

bool Data::operator==(const Data& other) const { return value_ == other.value_; }

}  // namespace shardwright
