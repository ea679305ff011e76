// For any run of layers that a cell might hold, the ways to recompute it that are worth considering.
#pragma once

#include <memory>
#include <shardwright/exporter.hpp>
#include <vector>

#include "pipeline/problem.hpp"

namespace shardwright::pipeline {

/// The activations of layers that the rule leaves no way to run: more than any limit.
inline constexpr double inexpressible_mb = 1e30;

struct Menu {
  struct Choice {
    double backward_time = 0;
    double activation_mb = 0;
    /// The last layer's kind, and the choice for the layers before it among the shorter menu's `stems`.
    Recompute kind = Recompute::full;
    std::uint32_t stem = 0;
  };

  double forward_time = 0;
  double parameter_mb = 0;
  /// From the fastest to the leanest. None is both slower and larger than another.
  std::vector<Choice> choices;
  /// What longer menus grow from. Under a rule, a beaten choice may be the only one that can go on.
  std::vector<Choice> stems;
  const Menu* shorter = nullptr;

  /// The fastest choice within `activation_mb`, or the leanest if there is none.
  int fastest_within(double activation_mb) const;
  /// The leanest choice within `backward_time`, or the fastest if there is none.
  int leanest_within(double backward_time) const;
  int leanest() const { return static_cast<int>(choices.size()) - 1; }
  CellKinds kinds(int choice) const;
};

/// Builds menus as they are asked for. For one thread.
class Menus {
 public:
  Menus(const Problem& problem, RecomputeRule rule);

  /// It lives as long as this does. Runs of the same layers share one menu.
  const Menu& of(int first, int count) {
    if (count == 0) return empty_;
    if (body_start_[first + count - 1] <= first) first = body_start_[first];
    const auto& row = built_[first];
    return count < std::ssize(row) && row[count] ? *row[count] : build(first, count);
  }

  /// The choices weighed so far: a measure of the time spent here.
  std::int64_t weighed() const { return weighed_; }

 private:
  const Menu& build(int first, int count);

  const Problem& problem_;
  RecomputeRule rule_;
  std::vector<std::size_t> body_of_;
  std::vector<int> body_start_;
  Menu empty_;
  std::vector<std::vector<std::unique_ptr<Menu>>> built_;
  std::int64_t weighed_ = 0;
};

}  // namespace shardwright::pipeline
