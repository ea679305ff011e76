// Estimates for one model. It keeps every trace, schedule and deal of blocks that it has made.
#pragma once

#include <deque>

#include "cost/estimate.hpp"
#include "cost/traced_model.hpp"
#include "pipeline/simulator.hpp"

namespace shardwright::cost {

/// For one thread at a time.
class Estimator {
 public:
  Estimator(TracedModel model, Schedules& schedules) : model_(std::move(model)), schedules_(schedules) {}

  TracedModel& model() { return model_; }

  /// The blocks as the trainer deals them by itself. Cells that are left over stay empty.
  Cells usual_cells(const ParallelConfig& layout, const Training& training);
  /// These throw for a layout that cannot cut the model.
  Case usual_case(const ParallelConfig& layout, const Training& training);
  Case case_with(const Cells& cells, const ParallelConfig& layout, const Training& training);

  /// With the pipeline simulated.
  Estimate estimate(const Case& one, const Training& training);
  /// The schedule, with a long step cut down to a few rounds of micro-batches.
  const pipeline::TaskGraph& short_graph(const ParallelConfig& layout, const Training& training);
  /// The share of the GPUs' peak that the model's own work takes up. Recomputation does not count.
  double utilisation(const ParallelConfig& layout, const Training& training, double step_s);

 private:
  const Workload& checked_workload(const ParallelConfig& layout, const Training& training);
  StageLoads loads_of(const Cells& cells, const Workload& workload, const PipelineShape& shape);

  TracedModel model_;
  Schedules& schedules_;
  std::map<std::array<std::int64_t, 5>, StageLoads> usual_loads_;
  std::deque<StageLoads> other_loads_;
};

/// What the simulator plays. The memory of all that does not come and go with micro-batches is in a stage's first cell.
std::vector<pipeline::CellCost> cell_costs(const Case& one, const Training& training, const Estimate& estimate);

/// The pipeline's MB.
inline constexpr double mib = 1 << 20;

}  // namespace shardwright::cost
