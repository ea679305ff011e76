#include "pipeline/search/menus.hpp"

#include <algorithm>
#include <tuple>

namespace shardwright::pipeline {
namespace {

using Choices = std::vector<Menu::Choice>;

/// Only cells of dozens of layers have more, and their choices differ by next to nothing.
constexpr std::size_t max_choices = 256;
/// Sums that differ only by the order of their terms count as equal.
constexpr double rounding = 1e-12;

Choices unbeaten(Choices all) {
  std::ranges::sort(all, {},
                    [](const Menu::Choice& c) { return std::tuple(c.backward_time, c.activation_mb, c.kind, c.stem); });
  Choices kept;
  for (const Menu::Choice& choice : all) {
    if (!kept.empty()) {
      if (choice.activation_mb >= kept.back().activation_mb * (1 - rounding)) continue;
      if (choice.backward_time <= kept.back().backward_time * (1 + rounding)) kept.pop_back();
    }
    kept.push_back(choice);
  }
  if (kept.size() <= max_choices) return kept;
  Choices thinned;
  for (std::size_t i = 0; i < max_choices; ++i) thinned.push_back(kept[i * (kept.size() - 1) / (max_choices - 1)]);
  return thinned;
}

}  // namespace

int Menu::fastest_within(double activation_mb) const {
  const auto found = std::partition_point(choices.begin(), choices.end() - 1,
                                          [&](const Choice& choice) { return choice.activation_mb > activation_mb; });
  return static_cast<int>(found - choices.begin());
}

int Menu::leanest_within(double backward_time) const {
  const auto past = std::partition_point(choices.begin() + 1, choices.end(), [&](const Choice& choice) {
    return choice.backward_time <= backward_time * (1 + rounding);
  });
  return static_cast<int>(past - choices.begin()) - 1;
}

CellKinds Menu::kinds(int choice) const {
  CellKinds kinds;
  const Choice* step = &choices[choice];
  for (const Menu* rest = shorter; rest != nullptr; rest = rest->shorter) {
    kinds.push_back(step->kind);
    step = &rest->stems.at(step->stem);
  }
  std::ranges::reverse(kinds);
  return kinds;
}

Menus::Menus(const Problem& problem, KindRule rule)
    : problem_(problem), rule_(std::move(rule)), body_of_(problem.body_of_each_layer()), built_(body_of_.size()) {
  for (const Body& body : problem.bodies)
    body_start_.insert(body_start_.end(), body.layers, static_cast<int>(body_start_.size()));
  empty_.choices = empty_.stems = Choices(1);
}

const Menu& Menus::build(int first, int count) {
  const Menu& shorter = of(first, count - 1);
  const Body& body = problem_.bodies[body_of_[first + count - 1]];
  auto menu = std::make_unique<Menu>();
  menu->forward_time = shorter.forward_time + body.forward_time;
  menu->parameter_mb = shorter.parameter_mb + body.parameter_mb;
  menu->shorter = &shorter;
  Choices all;
  for (const auto& [kind, cost] : body.recompute.costs) {
    Choices ending_so;
    for (std::uint32_t s = 0; s < shorter.stems.size(); ++s) {
      const Menu::Choice& stem = shorter.stems[s];
      if (rule_ && !rule_(count - 1, stem.kind, kind)) continue;
      ending_so.push_back({stem.backward_time + cost.backward_time, stem.activation_mb + cost.activation_mb, kind, s});
    }
    weighed_ += std::ssize(shorter.stems);
    if (rule_) ending_so = unbeaten(std::move(ending_so));
    all.insert(all.end(), ending_so.begin(), ending_so.end());
  }
  menu->choices = all.empty() ? Choices{{.activation_mb = inexpressible_mb}} : unbeaten(all);
  menu->stems = rule_ ? all : menu->choices;
  auto& row = built_[first];
  if (std::ssize(row) <= count) row.resize(count + 1);
  return *(row[count] = std::move(menu));
}

}  // namespace shardwright::pipeline
