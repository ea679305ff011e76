// Tables made from other tables.
#pragma once

#include <shardwright/data.hpp>
#include <shardwright/text.hpp>
#include <string_view>

namespace shardwright {

/// It keeps the table's origin.
inline Data without(const Data& table, std::initializer_list<std::string_view> keys) {
  Data::Table entries = table.as_table();
  std::erase_if(entries, [&](const Data::Entry& entry) { return contains(keys, entry.first); });
  Data rest = std::move(entries);
  if (!table.origin().empty()) rest.set_origin(table.origin());
  return rest;
}

/// Tables merge key by key, and any other value is replaced. So is a table whose text under `identity` changes.
inline Data overlaid(Data base, const Data& changes, std::string_view identity = {}) {
  if (!base.is_table() || !changes.is_table()) return changes;
  if (!identity.empty() && changes[identity].is_text() && changes[identity] != base[identity]) return changes;
  for (const auto& [key, value] : changes.as_table()) base.set(key, overlaid(base[key], value, identity));
  return base;
}

}  // namespace shardwright
