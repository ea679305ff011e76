#include "checkpoint/namings/amendments.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>

namespace shardwright {
namespace {

/// Gives the dotted key the one item of `value`, or takes it away if that list is empty. Returns what it had, likewise.
Data::List exchange_key(Data& table, std::string_view key, const Data::List& value) {
  const std::string first(key.substr(0, key.find('.')));
  if (first.size() < key.size()) {
    Data inner = table[first];
    if (!inner.is_table()) return {};
    Data::List old = exchange_key(inner, key.substr(first.size() + 1), value);
    table.set(first, std::move(inner));
    return old;
  }
  Data::Table entries = table.as_table();
  Data::List old;
  auto found = std::ranges::find(entries, first, &Data::Entry::first);
  if (found != entries.end()) {
    old.push_back(found->second);
    found = entries.erase(found);
  }
  if (!value.empty()) entries.emplace(found, first, value.front());
  table = std::move(entries);
  return old;
}

}  // namespace

Data amend(const Convention& convention, StateDict& state) {
  Data record;
  for (const auto& [key, source] : convention["amended"].as_table()) {
    const Data value = convention.holds(key) ? Data() : convention.compute(source);
    if (value.is_null()) continue;
    record.set(key, exchange_key(state.config, key, Data::List(1, value)));
    state.account.change(fmt::format("{}: {}", config_name, key),
                         fmt::format("set, since `{}` needs it in order to load these files", convention.name()));
  }
  if (!record.is_null()) write_json(state, config_name, state.config);
  return record;
}

Data unamended(Data config, const Data& record) {
  for (const auto& [key, old] : record.as_table()) {
    if (config.is_table()) exchange_key(config, key, old.as_list());
  }
  return config;
}

}  // namespace shardwright
