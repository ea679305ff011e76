#include "pipeline/search/menus.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace shardwright::pipeline {
namespace {

using Choices = std::vector<Menu::Choice>;

/// Only cells of dozens of layers have more.
constexpr std::size_t max_choices = 256;
/// Sums that differ only by the order of their terms count as equal.
constexpr double rounding = 1e-12;

/// How much slower each choice is than the convex hull of them all, at its size.
std::vector<double> above_hull(const Choices& choices) {
  const auto above_line = [&](std::size_t a, std::size_t point, std::size_t b) {
    const double along = (choices[a].activation_mb - choices[point].activation_mb) /
                         (choices[a].activation_mb - choices[b].activation_mb);
    return choices[point].backward_time - std::lerp(choices[a].backward_time, choices[b].backward_time, along);
  };
  std::vector<std::size_t> hull;
  for (std::size_t i = 0; i < choices.size(); ++i) {
    while (hull.size() > 1 && above_line(hull[hull.size() - 2], hull.back(), i) >= 0) hull.pop_back();
    hull.push_back(i);
  }
  std::vector<double> heights(choices.size());
  for (std::size_t h = 1; h < hull.size(); ++h) {
    for (std::size_t i = hull[h - 1] + 1; i < hull[h]; ++i) heights[i] = above_line(hull[h - 1], i, hull[h]);
  }
  return heights;
}

/// Keeps both ends, and in each band of sizes the best bargain. Keeping every n-th instead would lose a little with
/// each layer added, and a lot in the end.
Choices thinned(const Choices& choices) {
  const std::vector<double> heights = above_hull(choices);
  const double band_mb = (choices.front().activation_mb - choices.back().activation_mb) / (max_choices - 2);
  const auto band_of = [&](std::size_t i) {
    return std::floor((choices.front().activation_mb - choices[i].activation_mb) / band_mb);
  };
  Choices kept{choices.front()};
  for (std::size_t i = 1; i + 1 < choices.size();) {
    std::size_t best = i;
    for (const double band = band_of(i); i + 1 < choices.size() && band_of(i) == band; ++i)
      best = heights[i] < heights[best] ? i : best;
    kept.push_back(choices[best]);
  }
  kept.push_back(choices.back());
  return kept;
}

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
  return kept.size() <= max_choices ? kept : thinned(kept);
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

Menus::Menus(const Problem& problem, RecomputeRule rule)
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
