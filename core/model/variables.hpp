// The names that a family's expressions may use: its [config] table, then the keys of config.json, then its defaults.
#pragma once

#include <map>
#include <set>
#include <shardwright/error.hpp>

#include "model/expression.hpp"

namespace shardwright {

/// In a config that was taken from inside another, this has the other, which expressions call `outer`. Writers leave
/// out the keys of an inner config that have their defaults.
inline constexpr std::string_view nested_key = "shardwright.nested";

struct MissingKey final : Error {
  MissingKey(std::string name, const Data& config, const Data& asked_by);
  std::string key;
};

class Variables {
 public:
  using IsStored = std::function<bool(const std::string& path)>;
  /// Null if there is no such tensor.
  using ShapeOf = std::function<Data(const std::string& path)>;

  /// For one block: `index` is its number, and the two functions look below it.
  Variables(const Data& family, const Data& config, std::int64_t index = 0, IsStored is_stored = {},
            ShapeOf shape_of = {});

  /// The same, inside a module whose attributes are `self`.
  Variables within(Data self) const;
  const Data& self() const { return self_; }

  /// Text is an expression, also inside tables.
  Data compute(const Data& source);
  Data compute(const Expression& expression, const Data& source);
  Data lookup(const std::string& name, bool optional, const Data& asked_by);
  /// A key that is absent counts as false.
  bool holds(const Data& condition);
  /// The keys of a table whose conditions hold.
  std::vector<std::string> holding(const Data& conditions);

 private:
  bool is_written(const std::string& key) const;
  /// A key that is written as null has no default.
  Data setting(const std::string& key);
  const Data& defined(const std::string& name);

  const Data& family_;
  const Data& definitions_;
  const Data& config_;
  std::int64_t index_;
  IsStored is_stored_;
  ShapeOf shape_of_;
  Data self_;
  std::map<std::string, Data> values_;
  std::set<std::string> computing_;
};

}  // namespace shardwright
