#include "checkpoint/namings/naming_demands.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "checkpoint/namings/companions.hpp"

namespace shardwright {
namespace {

/// Every way to fill the holes of a name. No hole counts past `limit`, whatever a config claims.
std::vector<Captures> fillings_of(const Convention& convention, const NamePattern& name, std::int64_t limit) {
  std::vector<Captures> all(1);
  for (const std::string& hole : name.holes()) {
    std::vector<std::string> values{"weight", "bias"};
    if (hole != "kind") {
      values.clear();
      const std::int64_t count = std::min(convention.compute(convention["counts"].at(hole)).as_count(0), limit);
      for (std::int64_t number = 0; number < count; ++number) values.push_back(std::to_string(number));
    }
    std::vector<Captures> longer;
    for (Captures& captures : all) {
      for (const std::string& value : values) {
        captures[hole] = value;
        longer.push_back(captures);
      }
    }
    all = std::move(longer);
  }
  return all;
}

Data numbers_among(const Captures& captures) {
  Data numbers;
  for (const auto& [hole, value] : captures) {
    if (is_digits(value) && !is_digits(hole)) numbers.set(hole, std::int64_t{std::stoll(value)});
  }
  return numbers;
}

/// A companion is needed only where its module is quantised.
bool is_lacking(const Mapping& mapping, const Captures& own, const std::set<std::string>& stored) {
  const auto is_stored = [&](const NamePattern& name) { return stored.contains(name.fill(own)); };
  if (std::ranges::any_of(mapping.stored, is_stored)) return false;
  return !mapping.entry.has("beside") ||
         stored.contains(sibling_name(mapping, mapping.stored.front().fill(own), mapping.entry.text("beside")));
}

/// What a `written` condition sees: the numbers in the name, and what its scope makes of them.
bool is_wanted(const Convention& convention, const Convention::Mapping& mapping, const Captures& captures) {
  Data locals = numbers_among(captures);
  if (!convention.holds(mapping.scope["written"], locals)) return false;
  if (!mapping.entry["written"].is_text()) return convention.holds(mapping.entry["written"]);
  const Data sizes = convention.compute(mapping.scope["sizes"], locals);
  for (const auto& [name, value] : sizes.as_table()) locals.set(name, value);
  return convention.holds(mapping.entry["written"], locals);
}

}  // namespace

bool takes_known_tensors_only(const Convention& convention) { return convention["counts"].is_table(); }

bool is_written(const Convention& convention, const Convention::Mapping& mapping, const Captures& captures) {
  // A condition may index a list by a hole, so the counts come first.
  return std::ranges::all_of(captures,
                             [&](const auto& capture) {
                               const auto& [hole, value] = capture;
                               if (hole == "kind") return value != "bias" || convention.holds(mapping.entry["bias"]);
                               const Data count = convention.compute(convention["counts"][hole]);
                               return count.is_null() || std::stoll(value) < count.as_count(0);
                             }) &&
         is_wanted(convention, mapping, captures);
}

void require_demanded(const Convention& convention, const std::set<std::string>& stored) {
  std::vector<std::string> missing;
  for (const Convention::Mapping& mapping : convention.mappings()) {
    if (!mapping.entry.has("required") || !convention.holds(mapping.entry["required"]) ||
        !convention.holds(mapping.entry["when"]))
      continue;
    for (const Captures& captures : fillings_of(convention, mapping.holds.front().front(), std::ssize(stored) + 1)) {
      const auto own = mapping.stored_captures(captures);
      if (!own || !is_lacking(mapping, *own, stored) || !is_written(convention, mapping, captures)) continue;
      for (const auto& part : mapping.holds) {
        const std::string name = part.front().fill(captures);
        if (missing.empty() || missing.back() != name) missing.push_back(name);
      }
    }
  }
  if (missing.empty()) return;
  throw Error(
      fmt::format("`{}` needs {} that the model lacks", convention.name(), plural(std::ssize(missing), "tensor")),
      {.cause = "for this config, its loader insists on " + some_of(fold_numbered(missing), 6),
       .works = "another format; or --set KEY=VALUE, if the config declares what the model does not have"});
}

}  // namespace shardwright
