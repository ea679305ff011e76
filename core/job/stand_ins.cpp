#include "job/stand_ins.hpp"

#include <fmt/format.h>

#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

/// Made-up items lie this many tokens apart.
constexpr std::int64_t gap = 2;

/// The input whose `link` names that of `rule`, or null.
const InputRule* companion(const FamilyFacts& facts, std::string InputRule::*link, const InputRule& rule) {
  const auto found = std::ranges::find(facts.inputs, rule.input.name, link);
  return found == facts.inputs.end() ? nullptr : &*found;
}

std::int64_t tokens_for(const InputRule& rule, std::int64_t rows) {
  return checked_multiply(rows, rule.tokens) / rule.rows;
}

/// The rows of each item.
Shape items_in(const InputRule& rule, const HostTensor& grids, const std::string& where) {
  Shape items;
  const auto sizes = grids.as<std::int64_t>();
  const std::size_t width = rule.multiples.size();
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] < 1 || sizes[i] % rule.multiples[i % width] != 0) {
      throw Error(fmt::format("{}[{}, {}] is {}", rule.input.name, i / width, i % width, sizes[i]),
                  {.where = where, .works = "sizes above 0 that are multiples of " + bracketed(rule.multiples)});
    }
    if (i % width == 0) items.push_back(1);
    items.back() = checked_multiply(items.back(), sizes[i]);
  }
  return items;
}

/// The length of each unbroken stretch of marked tokens.
Shape runs_in(const HostTensor& marks) {
  Shape runs;
  const auto all = marks.as<std::int64_t>();
  for (std::int64_t i = 0; i < std::ssize(all); ++i) {
    if (all[i] != 1) continue;
    if (i % marks.shape[1] == 0 || all[i - 1] != 1) runs.push_back(0);
    ++runs.back();
  }
  return runs;
}

void require_grids(const FamilyFacts& facts, const InputRule& rule, const Inputs& inputs, const std::string& where) {
  const InputRule* grids = companion(facts, &InputRule::grids_of, rule);
  if (grids == nullptr || !inputs.contains(grids->input.name)) return;
  Shape items = items_in(*grids, inputs.at(grids->input.name), where);
  std::int64_t rows = 0;
  for (std::int64_t& item : items) {
    rows = checked_add(rows, item);
    item = tokens_for(rule, item);
  }
  if (const std::int64_t given = inputs.at(rule.input.name).shape[0]; rows != given) {
    throw Error(
        fmt::format("{} tells of {}, and {} has {}", grids->input.name, plural(rows, "row"), rule.input.name, given),
        {.where = where});
  }
  const InputRule* marks = companion(facts, &InputRule::marks, rule);
  if (marks == nullptr || !inputs.contains(marks->input.name)) return;
  if (const Shape runs = runs_in(inputs.at(marks->input.name)); runs != items) {
    throw Error(fmt::format("{} marks runs of {} tokens, and {} calls for {}", marks->input.name, bracketed(runs),
                            grids->input.name, bracketed(items)),
                {.where = where, .works = "a run of ones for each item, with text between them"});
  }
}

/// The sizes of each item to make up. Those of a grid differ, from item to item and from side to side.
std::vector<Shape> made_up_items(const FamilyFacts& facts, const InputRule& rule) {
  const InputRule* grids = companion(facts, &InputRule::grids_of, rule);
  if (grids == nullptr) return {{rule.rows}};
  std::vector<Shape> items(2, grids->multiples);
  for (std::size_t d = 1; d < grids->multiples.size(); ++d) {
    items[0][d] = checked_multiply(items[0][d], d % 2 == 1 ? 2 : 3);
    items[1][d] = checked_multiply(items[1][d], d % 2 == 1 ? 3 : 1);
  }
  return items;
}

}  // namespace

Shape placeholders_in(const FamilyFacts& facts, const Inputs& inputs) {
  Shape ids;
  for (const InputRule& rule : facts.inputs) {
    if (rule.placeholder && inputs.contains(rule.input.name)) ids.push_back(*rule.placeholder);
  }
  return ids;
}

void require_fit(const FamilyFacts& facts, const Inputs& inputs, const std::string& where) {
  for (const InputRule& rule : facts.inputs) {
    const std::string& name = rule.input.name;
    if (!inputs.contains(name)) continue;
    for (const std::string& other : rule.needs) {
      if (!inputs.contains(other))
        throw Error(fmt::format("{} is given without {}", name, other),
                    {.where = where, .works = "all the tensors that the model's processor gives"});
    }
    const std::string& first = facts.inputs.front().input.name;
    const HostTensor& ids = inputs.at(first);
    if (!rule.marks.empty() && inputs.at(name).shape != ids.shape) {
      throw Error(fmt::format("{} has the shape {}, and {} has {}", name, bracketed(inputs.at(name).shape), first,
                              bracketed(ids.shape)),
                  {.where = where});
    }
    if (!rule.placeholder) continue;
    require_grids(facts, rule, inputs, where);
    const std::int64_t rows = inputs.at(name).shape[0];
    const std::int64_t found = std::ranges::count(ids.as<std::int64_t>(), *rule.placeholder);
    if (checked_multiply(found, rule.rows) == checked_multiply(rows, rule.tokens)) continue;
    throw Error(fmt::format("{} stands for {}, and {} has {} of the id {}", name,
                            plural(tokens_for(rule, rows), "token"), first, found, *rule.placeholder),
                {.where = where, .works = "ids and pixels from one call of the model's processor"});
  }
}

std::int64_t room_for_stand_ins(const FamilyFacts& facts) {
  std::int64_t room = 0;
  for (const InputRule& rule : facts.inputs) {
    for (const Shape& item : rule.placeholder ? made_up_items(facts, rule) : std::vector<Shape>{})
      room = checked_add(room, gap + tokens_for(rule, count(item)));
  }
  return room;
}

void add_stand_ins(const FamilyFacts& facts, Inputs& inputs) {
  HostTensor& ids = inputs.at(facts.inputs.front().input.name);
  avoid_placeholders(facts, ids);
  std::int64_t sequence = 0;
  std::int64_t end = 0;
  for (const InputRule& rule : facts.inputs) {
    if (!rule.placeholder) continue;
    const std::vector<Shape> items = made_up_items(facts, rule);
    Shape shape = rule.input.shape;
    shape[0] = 0;
    Shape sizes;
    for (const Shape& item : items) {
      const std::int64_t tokens = tokens_for(rule, count(item));
      std::ranges::fill(ids.as<std::int64_t>().subspan(sequence * ids.shape[1] + end + gap, tokens), *rule.placeholder);
      end += gap + tokens;
      sequence = std::min(sequence + 1, ids.shape[0] - 1);
      shape[0] += count(item);
      sizes.insert(sizes.end(), item.begin(), item.end());
    }
    inputs.emplace(rule.input.name, HostTensor{shape});
    const auto add = [&](const InputRule& other, const Shape& own) {
      return inputs.emplace(other.input.name, HostTensor{own, DType::i64}).first->second.as<std::int64_t>().begin();
    };
    if (const InputRule* grids = companion(facts, &InputRule::grids_of, rule))
      std::ranges::copy(sizes, add(*grids, {std::ssize(items), std::ssize(items.front())}));
    if (const InputRule* marks = companion(facts, &InputRule::marks, rule)) {
      std::ranges::transform(ids.as<std::int64_t>(), add(*marks, ids.shape),
                             [&](std::int64_t id) { return id == *rule.placeholder ? 1 : 0; });
    }
  }
}

void avoid_placeholders(const FamilyFacts& facts, HostTensor& ids) {
  const auto is_taken = [&](std::int64_t id) {
    return std::ranges::any_of(facts.inputs, [&](const InputRule& rule) { return rule.placeholder == id; });
  };
  std::int64_t free = 0;
  while (is_taken(free)) ++free;
  std::ranges::replace_if(ids.as<std::int64_t>(), is_taken, free);
}

}  // namespace shardwright
