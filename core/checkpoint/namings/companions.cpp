#include "checkpoint/namings/companions.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "checkpoint/namings/numbers.hpp"

namespace shardwright {
namespace {

constexpr std::string_view kind_hole = "{kind}";

/// A name, or lists of them, with the companion's in place of their last hole.
Data ending_in(const Data& names, const std::string& kind) {
  if (names.is_list()) {
    Data::List all;
    for (const Data& name : names.as_list()) all.push_back(ending_in(name, kind));
    return all;
  }
  const std::string& text = names.as_text();
  if (!text.ends_with(kind_hole))
    throw Error("the names of a `packed` tensor must end in {kind}", {.where = names.origin()});
  Data name = text.substr(0, text.size() - kind_hole.size()) + kind;
  name.set_origin(names.origin());
  return name;
}

Data companion_entry(Data entry, const Data& companion) {
  const std::string& kind = companion.at("name").as_text();
  for (const char* key : {"stored", "holds"}) {
    if (entry.has(key)) entry.set(key, ending_in(entry[key], kind));
  }
  entry.set("companion", kind);
  entry.set("required", false);
  for (const auto& [key, value] : companion.as_table()) {
    if (key != "name" && key != "when") entry.set(key, value);
  }
  return entry;
}

/// By the rest of their names, and without their first `stacked` dims.
Data shapes_under(const std::map<std::string, Shape>& shapes, const std::string& prefix, std::size_t stacked) {
  Data found = Data::Table();
  for (auto one = shapes.lower_bound(prefix); one != shapes.end() && one->first.starts_with(prefix); ++one) {
    const Shape& shape = one->second;
    const auto dropped = static_cast<std::ptrdiff_t>(std::min(stacked, shape.size()));
    found.set(one->first.substr(prefix.size()), Shape(shape.begin() + dropped, shape.end()));
  }
  return found;
}

}  // namespace

Data::List entries_with_companions(const Convention& convention) {
  Data::List in_force;
  for (const Data& companion : convention["companion"].as_list()) {
    if (convention.holds(companion["when"])) in_force.push_back(companion);
  }
  Data::List entries;
  for (const Data& entry : convention["tensor"].as_list()) {
    entries.push_back(entry);
    if (!entry.has("packed")) continue;
    for (const Data& companion : in_force) entries.push_back(companion_entry(entry, companion));
  }
  return entries;
}

std::string sibling_name(const Mapping& mapping, const std::string& name, const std::string& kind) {
  return name.substr(0, name.size() - mapping.entry.text("companion").size()) + kind;
}

Data companion_locals(const Convention& convention, const Convention::Match& match) {
  const Mapping& mapping = *match.mapping;
  if (!mapping.entry.has("companion")) return {};
  const Facts& facts = convention.facts();
  Captures captures = match.captures;
  for (const std::string& hole : match.stacked) captures.try_emplace(hole, "0");
  const std::string first = mapping.holds.front().front().fill(captures);
  const bool is_logical = facts.writing && (*facts.shapes).contains(first);
  const Data cut = convention.compute(mapping.entry["cut"]);
  Data locals{{"packed", mapping.entry["packed"]},
              {"cut", cut.is_null() ? Data(false) : cut},
              {"halves", mapping.holds.size() == 2 && !mapping.entry.has("rows")},
              {"shapes", shapes_under(facts.shapes, sibling_name(mapping, is_logical ? first : match.name, ""),
                                      is_logical ? 0 : match.stacked.size())}};
  for (const auto& [name, source] : mapping.entry["sizes"].as_table())
    locals.set(name, convention.compute(source, locals));
  return locals;
}

void require_acceptable(const Convention& convention, const Convention::Match& match) {
  const Data& conditions = match.mapping->entry["refused"];
  const Data locals = conditions.is_null() ? Data() : companion_locals(convention, match);
  for (const auto& [reason, condition] : conditions.as_table()) {
    if (!convention.holds(condition, locals)) continue;
    throw Error(fmt::format("`{}` cannot hold {} at tp = {}", convention.name(), match.name,
                            convention.facts().mesh.size("tp")),
                {.cause = reason, .works = "another tp or another quantisation; or --dequantise"});
  }
}

StateDict::Tensor Implied::tensor() const {
  return computed_tensor(name, DType::i32, {size}, [size = size, run = size / runs] {
    Numbers indices;
    for (std::int64_t i = 0; i < size; ++i) {
      const std::int64_t index = i / run;
      indices.push_back(double(index));
    }
    return indices;
  });
}

std::vector<Implied> implied_by(const Convention& convention, const std::map<std::string, Shape>& logical) {
  std::vector<Implied> all;
  for (const Data& entry : convention["implied"].as_list()) {
    if (!convention.holds(entry["when"])) continue;
    const std::string& beside = entry.at("beside").as_text();
    for (const auto& tensor : logical) {
      if (!tensor.first.ends_with("." + beside)) continue;
      const std::string prefix = tensor.first.substr(0, tensor.first.size() - beside.size());
      const Data locals{{"shapes", shapes_under(logical, prefix, 0)}};
      const Implied& one = all.emplace_back(Implied{prefix + entry.at("name").as_text(),
                                                    convention.compute(entry.at("size"), locals).as_count(),
                                                    convention.compute(entry.at("runs"), locals).as_count()});
      if (one.size % one.runs != 0)
        throw Error(fmt::format("the {} inputs of {} do not form {} equal groups", one.size, tensor.first, one.runs));
    }
  }
  return all;
}

bool leave_out_implied(const Convention& convention, StateDict& logical) {
  std::map<std::string, Implied> expected;
  for (const Implied& one : implied_by(convention, convention.facts().shapes)) expected.emplace(one.name, one);
  const auto is_implied = [&](const StateDict::Tensor& tensor) { return expected.contains(tensor.name); };
  for (const StateDict::Tensor& tensor : logical.tensors) {
    if (!is_implied(tensor)) continue;
    if (numbers_in(tensor) == numbers_in(expected[tensor.name].tensor())) {
      logical.account.leave_out(tensor.name, fmt::format("it only counts up, as `{}` assumes", convention.name()));
    } else {
      throw Error(fmt::format("`{}` has no place for {}", convention.name(), tensor.name),
                  {.cause = "it puts the inputs in another order, which the loader would ignore",
                   .works = "--dequantise, or another format"});
    }
  }
  return std::erase_if(logical.tensors, is_implied) > 0;
}

}  // namespace shardwright
