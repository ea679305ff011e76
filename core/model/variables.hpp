// The names that a family's expressions may use: its [config] table, then the keys of config.json.
#pragma once

#include <map>
#include <set>
#include <shardwright/error.hpp>

#include "model/expression.hpp"

namespace shardwright {

struct MissingKey final : Error {
  MissingKey(std::string name, const Data& config, const Data& asked_by);
  std::string key;
};

class Variables {
 public:
  using IsStored = std::function<bool(const std::string& path)>;

  /// For one block: `index` is its number, and `is_stored` looks below it.
  Variables(const Data& definitions, const Data& config, std::int64_t index, IsStored is_stored);

  /// Text is an expression, also inside tables.
  Data compute(const Data& source);
  Data compute(const Expression& expression, const Data& source);
  Data lookup(const std::string& name, bool optional, const Data& asked_by);

 private:
  const Data& defined(const std::string& name);

  const Data& definitions_;
  const Data& config_;
  std::int64_t index_;
  IsStored is_stored_;
  std::map<std::string, Data> values_;
  std::set<std::string> computing_;
};

}  // namespace shardwright
