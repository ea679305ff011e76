// A plan in the making, and the way from a parameter to its entry in a plan.
#pragma once

#include <shardwright/model.hpp>
#include <shardwright/plan.hpp>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace shardwright {

/// Lists each tensor once, with every stage on which a module uses it. The steps of planning then fill in the cuts.
class Draft {
 public:
  Draft(const Model& model, Mesh mesh, std::vector<std::vector<std::string>> cells);

  /// Its spec has no dims until something cuts it.
  PlannedTensor& of(const Parameter& parameter);
  bool is_tied(const Parameter& parameter) const { return slots_.at(&parameter).is_tied; }

  Plan plan;
  /// One for each of the plan's tensors.
  std::vector<const Parameter*> parameters;
  /// The quantised weights whose packed tensors are among those.
  std::vector<const Parameter*> quantised;

 private:
  struct Slot {
    std::size_t number = 0;
    bool is_stored = true;
    bool is_tied = false;
  };

  void add(const Model& model, const std::string& path, const Parameter& parameter, std::int64_t cell);
  /// Returns whether it is new.
  bool list(const std::string& path, const Parameter& parameter, bool is_stored, std::int64_t cell);

  std::unordered_map<const Parameter*, Slot> slots_;
};

/// Finds parameters in a finished plan, which must outlive it.
class PlanIndex {
 public:
  /// With `firsts_only` it lacks all but the first tensor of each stack, and so most of a large model.
  explicit PlanIndex(const Plan& plan, bool firsts_only = false);

  /// Null if there is none.
  const PlannedTensor* find(const std::string& path, const Parameter& parameter) const;
  /// Throws if the plan is another model's.
  const PlannedTensor& of(const std::string& path, const Parameter& parameter) const;

 private:
  const Plan& plan_;
  std::unordered_map<std::string_view, const PlannedTensor*> by_name_;
};

}  // namespace shardwright
