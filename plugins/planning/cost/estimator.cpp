#include "cost/estimator.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>

namespace shardwright::cost {
namespace {

/// After this many rounds of micro-batches, each further one takes as long as the last.
constexpr std::int64_t simulated_rounds = 4;

PipelineShape shape_for(const ParallelConfig& layout, const Training& training) {
  return {layout.pp, layout.vpp, layout.micro_batches(training.global_batch)};
}

/// The shortest step that still has every peak of memory.
PipelineShape for_peaks(PipelineShape shape) {
  if (shape.chunks > 1) return shortened(shape, simulated_rounds - 1);
  shape.micro_batches = std::min(shape.micro_batches, shape.stages);
  return shape;
}

/// A cell takes blocks until the work so far passes its share of all the work, the output layer's included.
Shape sizes_by_work(const Workload& whole, const std::vector<std::size_t>& blocks, std::int64_t cells) {
  double all = whole.segments.back().matmul_flops;
  for (const std::size_t segment : blocks) all += whole.segments[segment].matmul_flops;
  Shape sizes(static_cast<std::size_t>(cells));
  std::size_t cell = 0;
  double done = 0;
  for (const std::size_t segment : blocks) {
    ++sizes[cell];
    done += whole.segments[segment].matmul_flops;
    if (done * static_cast<double>(cells) > all * static_cast<double>(cell + 1) && cell + 1 < sizes.size()) ++cell;
  }
  return sizes;
}

}  // namespace

Cells Estimator::usual_cells(const ParallelConfig& layout, const Training& training) {
  const std::int64_t blocks = std::ssize(model_.blocks());
  const std::int64_t count = layout.pp * layout.vpp;
  const bool by_work = training.profile.deals_by_work > 0;
  pipeline::require_within_limits(shortened(shape_for(layout, training), simulated_rounds));
  const Shape sizes = by_work ? sizes_by_work(model_.workload({}, training.seq), model_.blocks(), count) : Shape{};
  Cells cells;
  for (std::int64_t k = 0; k < count; ++k)
    cells.emplace_back(by_work ? sizes[k] : deal({0, blocks}, count, k).size(), layout.recompute);
  // The embedding takes a cell to itself, as the loss does.
  if (!by_work && count == blocks + pipeline::end_cells) std::swap(cells.front(), cells[blocks]);
  return cells;
}

const Workload& Estimator::checked_workload(const ParallelConfig& layout, const Training& training) {
  const Workload& workload = model_.workload(layout, training.seq);
  if (layout.ep > 1 && std::ranges::max(workload.segments, {}, &Segment::expert_parameters).expert_parameters == 0)
    throw Error(fmt::format("the model has no experts to deal over ep {}", layout.ep), {.works = "ep 1"});
  return workload;
}

StageLoads Estimator::loads_of(const Cells& cells, const Workload& workload, const PipelineShape& shape) {
  return {cells, model_.blocks(), workload.segments.size() - 1, schedules_.graph(shape)};
}

Case Estimator::usual_case(const ParallelConfig& layout, const Training& training) {
  const Workload& workload = checked_workload(layout, training);
  const PipelineShape shape = for_peaks(shape_for(layout, training));
  const std::array<std::int64_t, 5> key{shape.stages, shape.chunks, shape.micro_batches,
                                        static_cast<std::int64_t>(layout.recompute),
                                        training.profile.deals_by_work > 0};
  auto known = usual_loads_.find(key);
  if (known == usual_loads_.end())
    known = usual_loads_.emplace(key, loads_of(usual_cells(layout, training), workload, shape)).first;
  return {layout, &workload, &known->second};
}

Case Estimator::case_with(const Cells& cells, const ParallelConfig& layout, const Training& training) {
  const Workload& workload = checked_workload(layout, training);
  return {layout, &workload,
          &other_loads_.emplace_back(loads_of(cells, workload, for_peaks(shape_for(layout, training))))};
}

const pipeline::TaskGraph& Estimator::short_graph(const ParallelConfig& layout, const Training& training) {
  return schedules_.graph(shortened(shape_for(layout, training), simulated_rounds));
}

Estimate Estimator::estimate(const Case& one, const Training& training) {
  Estimate estimate;
  estimate_quickly(one, training, estimate);
  if (one.layout.pp == 1) return estimate;
  const std::vector<pipeline::CellCost> cells = cell_costs(one, training, estimate);
  pipeline::Durations durations(cells.size());
  for (std::size_t k = 0; k < cells.size(); ++k) durations.set(k, cells[k].forward_time, cells[k].backward_time);
  std::vector<double> finish;
  const PipelineShape shape = shape_for(one.layout, training);
  const pipeline::TaskGraph& graph = short_graph(one.layout, training);
  double simulated_s = graph.time(durations, finish);
  if (const std::int64_t rounds_left = (shape.micro_batches - graph.shape().micro_batches) / shape.stages;
      rounds_left > 0) {
    const double round_s =
        simulated_s - schedules_.graph(shortened(shape, simulated_rounds - 1)).time(durations, finish);
    simulated_s += static_cast<double>(rounds_left) * round_s;
  }
  estimate.time.bubble += std::max(0.0, simulated_s - estimate.pipeline_s);
  estimate.pipeline_s = std::max(simulated_s, estimate.pipeline_s);
  return estimate;
}

double Estimator::utilisation(const ParallelConfig& layout, const Training& training, double step_s) {
  const double peak = training.fp8 ? training.gpu.fp8_flops : training.gpu.bf16_flops;
  return 3 * model_.totals(training.seq).flops * static_cast<double>(training.global_batch) /
         (step_s * peak * static_cast<double>(layout.gpus()));
}

std::vector<pipeline::CellCost> cell_costs(const Case& one, const Training& training, const Estimate& estimate) {
  const double slack = 1 + training.profile.fragmentation;
  std::vector<pipeline::CellCost> cells;
  for (const StageLoads::Counts& counts : one.loads->cells) {
    cells.push_back({.forward_time = sum_over(counts, estimate.prices, &Price::forward_s) + estimate.send_s,
                     .backward_time = sum_over(counts, estimate.prices, &Price::backward_s) + estimate.send_s,
                     .activation_mb = slack * sum_over(counts, estimate.prices, &Price::activation_bytes) / mib});
  }
  for (std::size_t s = 0; s < estimate.stages.size(); ++s)
    cells[s].parameter_mb = (estimate.stages[s].needed() - slack * estimate.stages[s].activations) / mib;
  return cells;
}

}  // namespace shardwright::cost
