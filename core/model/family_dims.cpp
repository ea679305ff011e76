#include "model/family_dims.hpp"

#include <fmt/format.h>

#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

/// A dim's name, or else a size.
Dim dim_from(const Data& source, const Dims& known, Variables& variables) {
  if (source.is_text() && known.contains(source.as_text())) return known.at(source.as_text());
  return {variables.compute(source).as_count()};
}

const Dim& dim_of_units(const Data& name, const Dims& known) {
  const auto found = known.find(name.as_text());
  if (found != known.end() && found->second.grain.parts.size() == 1 && found->second.grain.parts.front().units > 0)
    return found->second;
  std::vector<std::string> names;
  for (const auto& entry : known) names.push_back(entry.first);
  throw Error(fmt::format("`{}` is no dim that consists of units, such as heads", name.as_text()),
              {.where = name.origin(), .works = suggest(name.as_text(), names)});
}

Dim defined_by(const Data& entry, const Dims& known, Variables& variables) {
  const auto size = [&](const char* key) { return entry.has(key) ? variables.compute(entry[key]).as_count() : 1; };
  if (entry.has("fused")) {
    entry.allow_only({"fused", "rounds"});
    std::vector<Dim> parts;
    for (const Data& part : entry["fused"].as_list()) parts.push_back(dim_from(part, known, variables));
    if (parts.empty()) throw Error("there is nothing to fuse", {.where = entry["fused"].origin()});
    return Dim::fused(parts, size("rounds"));
  }
  if (entry.has("per")) {
    entry.allow_only({"per", "width"});
    Dim dim = dim_of_units(entry["per"], known);
    dim.size = checked_multiply(dim.grain.parts.front().units, size("width"));
    return dim;
  }
  entry.allow_only({"units", "width", "follows", "noun"});
  const std::int64_t units = variables.compute(entry.at("units")).as_count();
  if (!entry.has("follows")) return Dim::of_units(units, size("width"), entry.text("noun", "heads"));
  const Dim& leader = dim_of_units(entry["follows"], known);
  if (leader.grain.parts.front().units % units != 0) {
    throw Error(
        fmt::format("{} {} cannot be shared equally among {}", leader.grain.parts.front().units, leader.noun, units),
        {.where = variables.compute(entry["units"]).origin()});
  }
  return Dim::following(leader, units, size("width"));
}

}  // namespace

Dims with_defined(Dims known, const Data& entries, Variables& variables) {
  for (const auto& [name, entry] : entries.as_table())
    known.insert_or_assign(name, defined_by(entry, known, variables));
  return known;
}

}  // namespace shardwright
