#include "config_keys.hpp"

#include <fmt/format.h>

#include <map>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "description.hpp"

namespace shardwright::huggingface {
namespace {

void add_leaves(const std::string& path, const Data& table, Data::Table& leaves) {
  for (const auto& [key, value] : table.as_table()) {
    if (value.is_table()) {
      add_leaves(join_path(path, key), value, leaves);
    } else {
      leaves.emplace_back(join_path(path, key), value);
    }
  }
}

void put(Data& table, std::string_view path, const Data& value) {
  const std::size_t dot = path.find('.');
  if (dot == std::string_view::npos) {
    table.set(path, value);
    return;
  }
  Data inner = table[path.substr(0, dot)];
  if (!inner.is_null() && !inner.is_table()) {
    throw Error(fmt::format("cannot set a key below `{}`", path.substr(0, dot)),
                {.where = inner.origin(), .cause = "it is no table"});
  }
  put(inner, path.substr(dot + 1), value);
  table.set(path.substr(0, dot), std::move(inner));
}

/// Where a bare key is meant to go.
std::vector<std::string> places_for(const Data& config, const std::string& key) {
  constexpr std::string_view older = "rope_scaling.";
  if (key.starts_with(older) && config.has("rope_parameters") && !config.has("rope_scaling"))
    return {"rope_parameters." + key.substr(older.size())};
  if (is_dtype_key(key) && config.has("dtype") && (key != "dtype" || config.has("torch_dtype")))
    return {"dtype", "torch_dtype"};
  std::vector<std::string> nested;
  std::vector<Data> values;
  for (const auto& [path, value] : leaves_of(config)) {
    if (path == key || last_key(path) != key) continue;
    nested.push_back(path);
    values.push_back(value);
  }
  if (nested.size() == 1 && !config.has(key)) return nested;
  if (nested.empty() || config.has(key)) {
    // A lone nested copy of the same value is the one that newer libraries read.
    if (nested.size() == 1 && values.front() == config[key]) return {key, nested.front()};
    return {key};
  }
  throw Error(fmt::format("the config has `{}` in several places", key),
              {.works = "--set with one of " + join(nested)});
}

}  // namespace

Data::Table leaves_of(const Data& config) {
  Data::Table leaves;
  add_leaves("", config, leaves);
  return leaves;
}

std::string_view last_key(std::string_view path) { return path.substr(path.rfind('.') + 1); }

void replace_config(StateDict& state, const Data& config, const std::string& why) {
  if (config.json() == state.config.json()) return;
  std::map<std::string, std::string> old;
  for (const auto& [path, value] : leaves_of(state.config)) old[path] = value.json();
  for (const auto& [path, value] : leaves_of(config)) {
    const auto before = old.extract(path);
    if (before && before.mapped() == value.json()) continue;
    state.account.change(fmt::format("{}: {}", config_name, path),
                         fmt::format("{} becomes {}, {}", before ? before.mapped() : "nothing", value.json(), why));
  }
  for (const auto& gone : old) state.account.change(fmt::format("{}: {}", config_name, gone.first), "removed, " + why);
  const std::string origin = state.config.origin();
  state.config = config;
  if (!origin.empty()) state.config.set_origin(origin);
  remove_file(state, config_name);
}

Data overridden(Data config, const Data& overrides) {
  for (const auto& [key, value] : overrides.as_table()) {
    for (const std::string& path : places_for(config, key)) put(config, path, value);
  }
  return config;
}

const Data& override_of(const Data& overrides, std::string_view key) {
  for (const auto& [path, value] : overrides.as_table()) {
    if (last_key(path) == key) return value;
  }
  return overrides[key];
}

Data with_key(const Data& config, const std::string& key, const Data& from, const Data& to) {
  Data result = config;
  bool is_there = false;
  for (const auto& [path, value] : leaves_of(config)) {
    const bool is_same = value.is_number() && from.is_number() ? value.as_real() == from.as_real() : value == from;
    if (!last_key(path).ends_with(key) || !is_same) continue;
    put(result, path, to);
    is_there = true;
  }
  if (!is_there) result.set(key, to);
  return result;
}

}  // namespace shardwright::huggingface
