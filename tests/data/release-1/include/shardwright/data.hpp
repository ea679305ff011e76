// A JSON-like value: job settings, config.json, a module's attributes and a command's result.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <shardwright/export.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace shardwright {

/// Tables keep insertion order. A value read from a file remembers its place there, so each `as_`
/// accessor can throw an Error that points at the line. Nothing is converted silently: 4.0 is no integer.
class SHARDWRIGHT_API Data {
 public:
  using List = std::vector<Data>;
  using Entry = std::pair<std::string, Data>;
  using Table = std::vector<Entry>;

  Data();
  Data(bool value);
  Data(std::int64_t value);
  template <std::integral T>
  Data(T value) : Data(static_cast<std::int64_t>(value)) {}
  Data(double value);
  Data(std::string value);
  Data(std::string_view value);
  Data(const char* value);
  Data(List value);
  Data(Table value);
  Data(std::initializer_list<Entry> entries);
  template <class T>
  Data(const std::vector<T>& values) : Data(List(values.begin(), values.end())) {}

  Data(const Data&);
  Data(Data&&) noexcept;
  Data& operator=(const Data&);
  Data& operator=(Data&&) noexcept;
  ~Data();

  bool is_null() const { return std::holds_alternative<std::monostate>(value_); }
  bool is_bool() const { return std::holds_alternative<bool>(value_); }
  bool is_int() const { return std::holds_alternative<std::int64_t>(value_); }
  bool is_number() const { return is_int() || std::holds_alternative<double>(value_); }
  bool is_text() const { return std::holds_alternative<std::string>(value_); }
  bool is_list() const { return std::holds_alternative<List>(value_); }
  bool is_table() const { return std::holds_alternative<Table>(value_); }

  bool as_bool() const;
  std::int64_t as_int() const;
  /// An integer that is at least `least`.
  std::int64_t as_count(std::int64_t least = 1) const;
  double as_real() const;
  const std::string& as_text() const;
  /// Null reads as an empty list or table, so an absent section needs no test.
  const List& as_list() const;
  const Table& as_table() const;
  std::vector<std::int64_t> as_ints() const;
  std::vector<std::string> as_texts() const;

  /// The entry under `key`, or null.
  const Data& operator[](std::string_view key) const;
  /// The entry under `key`, which must be there.
  const Data& at(std::string_view key) const;
  bool has(std::string_view key) const { return !(*this)[key].is_null(); }

  bool flag(std::string_view key, bool otherwise = false) const;
  std::int64_t integer(std::string_view key, std::int64_t otherwise) const;
  double real(std::string_view key, double otherwise) const;
  std::string text(std::string_view key, std::string_view otherwise = {}) const;

  /// Adds or replaces an entry, and returns it. Null becomes a table.
  Data& set(std::string_view key, Data value);
  /// Appends to a list. Null becomes a list.
  void push(Data value);

  /// Throws for a key that is not among `known`, suggesting the nearest.
  void allow_only(const std::vector<std::string>& known) const;

  /// Where the value came from, such as `job.toml:4:6 (mesh.tp)`; may be empty.
  std::string origin() const;
  void set_origin(std::string origin);

  /// Compact when `indent` is 0.
  std::string json(int indent = 0) const;

  bool operator==(const Data& other) const;

 private:
  template <class T>
  const T& expect(std::string_view kind) const;

  std::variant<std::monostate, bool, std::int64_t, double, std::string, List, Table> value_;
  std::shared_ptr<const std::string> origin_;
};

}  // namespace shardwright
