// A model cut down to one block of each sort, and traced once for each way of cutting a block.
#pragma once

#include <map>
#include <optional>
#include <shardwright/planner.hpp>

#include "cost/parallel_config.hpp"
#include "cost/workload.hpp"

namespace shardwright::cost {

/// A job's `mesh` and `patterns` for the weights of one pipeline stage. In a mesh, ep is an axis of its own.
Data cut_settings(const ParallelConfig& layout, const Registry& registry, const Data& patterns);

class TracedModel {
 public:
  /// Training starts from plain weights, however a checkpoint packs them. `settings` give the choices and the mutators.
  TracedModel(const Registry& registry, const Data& config, const std::string& family, Data settings = {});

  /// For each block in running order, its segment of any workload.
  const std::vector<std::size_t>& blocks() const { return segment_of_block_; }

  /// Throws Infeasible if the layout cannot cut the model.
  const Workload& workload(const ParallelConfig& layout, std::int64_t seq);
  /// Null instead.
  const Workload* workload_if_feasible(const ParallelConfig& layout, std::int64_t seq);

  struct Totals {
    double parameters = 0;
    /// Of one sequence's forward pass.
    double flops = 0;
    bool has_experts = false;
  };
  Totals totals(std::int64_t seq);

 private:
  using Key = std::array<std::int64_t, 6>;
  static Key key_of(const ParallelConfig& layout, std::int64_t seq);
  void keep_one_block_of_each_sort(const std::vector<Rule>& rules);
  const Plan& plan_for(const ParallelConfig& layout);

  const Registry& registry_;
  Data settings_;
  Model model_;
  /// The latest, and the settings that it holds for.
  std::optional<Plan> plan_;
  Data planned_for_;
  std::vector<std::string> samples_;
  std::vector<std::size_t> segment_of_block_;
  /// Empty for a cut that was refused.
  std::map<Key, std::optional<Workload>> workloads_;
};

}  // namespace shardwright::cost
