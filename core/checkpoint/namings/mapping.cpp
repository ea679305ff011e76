#include "checkpoint/namings/mapping.hpp"

#include <algorithm>
#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>

namespace shardwright {
namespace {

Data::List one_or_many(const Data& names) { return names.is_text() ? Data::List(1, names) : names.as_list(); }

std::vector<NamePattern> prefixed(const Data& prefix, const Data& names) {
  Data::List whole;
  for (const Data& name : one_or_many(names)) {
    whole.emplace_back((prefix.is_null() ? "" : prefix.as_text()) + name.as_text());
    whole.back().set_origin(name.origin());
  }
  return NamePattern::all_in(whole);
}

Mapping mapping_of(const Data& entry, const Data& scope) {
  Mapping mapping{entry, scope, prefixed(scope["stored"], entry.at("stored")), {}, {}};
  for (const Data& part : one_or_many(entry.has("holds") ? entry["holds"] : entry["stored"]))
    mapping.holds.push_back(prefixed(scope["holds"], part));
  if (mapping.stored.empty() || mapping.holds.empty() ||
      std::ranges::count(mapping.holds, 0U, &std::vector<NamePattern>::size) > 0)
    throw Error("a tensor needs a name", {.where = entry.origin()});
  for (const auto& [hole, first] : scope["first"].as_table()) mapping.firsts[hole] = first.as_count(0);
  return mapping;
}

}  // namespace

Captures Mapping::logical_captures(Captures stored_captures) const {
  for (auto& [hole, value] : stored_captures) {
    if (firsts.contains(hole)) value = std::to_string(checked_add(std::stoll(value), firsts.at(hole)));
  }
  return stored_captures;
}

std::optional<Captures> Mapping::stored_captures(Captures logical) const {
  for (auto& [hole, value] : logical) {
    if (!firsts.contains(hole)) continue;
    const std::int64_t number = std::stoll(value) - firsts.at(hole);
    if (number < 0) return std::nullopt;
    value = std::to_string(number);
  }
  return logical;
}

std::vector<Mapping> mappings_of(const Data& entries, const Data::List& in_force) {
  std::vector<Mapping> mappings;
  for (const Data& entry : entries.as_list()) {
    if (!entry.has("in")) mappings.push_back(mapping_of(entry, {}));
    for (const Data& scope : in_force) {
      if (scope["name"] == entry["in"]) mappings.push_back(mapping_of(entry, scope));
    }
  }
  return mappings;
}

}  // namespace shardwright
