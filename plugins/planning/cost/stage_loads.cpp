#include "cost/stage_loads.hpp"

#include <algorithm>

namespace shardwright::cost {
namespace {

using Counts = StageLoads::Counts;

/// Trainers also run steps that are too short to fill the pipeline. Such a step is a full one with the later
/// micro-batches left out.
class AllowingShortSteps final : public Schedule {
 public:
  explicit AllowingShortSteps(const Schedule& schedule) : schedule_(schedule) {}

  std::int64_t fixed_chunks() const override { return schedule_.fixed_chunks(); }

  std::vector<Task> order(const PipelineShape& shape, std::int64_t stage) const override {
    std::vector<Task> tasks =
        schedule_.order({shape.stages, shape.chunks, std::max(shape.micro_batches, shape.stages)}, stage);
    std::erase_if(tasks, [&](const Task& task) { return task.micro_batch >= shape.micro_batches; });
    return tasks;
  }

 private:
  const Schedule& schedule_;
};

void add(Counts& sum, const Counts& counts, double times) {
  for (std::size_t p = 0; p < sum.size(); ++p) sum[p] += times * counts[p];
}

void keep_unless_covered(std::vector<Counts>& peaks, const Counts& peak) {
  const auto covers = [](const Counts& a, const Counts& b) { return std::ranges::equal(a, b, std::greater_equal{}); };
  if (std::ranges::any_of(peaks, [&](const Counts& other) { return covers(other, peak); })) return;
  std::erase_if(peaks, [&](const Counts& other) { return covers(peak, other); });
  peaks.push_back(peak);
}

}  // namespace

std::vector<std::int64_t> sizes_of(const Cells& cells) {
  std::vector<std::int64_t> sizes;
  for (const pipeline::CellKinds& cell : cells) sizes.push_back(std::ssize(cell));
  return sizes;
}

const pipeline::TaskGraph& Schedules::graph(const PipelineShape& shape) {
  const std::array key{shape.stages, shape.chunks, shape.micro_batches};
  if (const auto known = graphs_.find(key); known != graphs_.end()) return known->second;
  const std::string name = pipeline::usual_schedule(shape);
  return graphs_.try_emplace(key, AllowingShortSteps(registry_.get<Schedule>(name)), name, shape).first->second;
}

PipelineShape shortened(PipelineShape shape, std::int64_t rounds) {
  shape.micro_batches = std::min(shape.micro_batches, rounds * shape.stages + shape.micro_batches % shape.stages);
  return shape;
}

StageLoads::StageLoads(const Cells& kinds, const std::vector<std::size_t>& blocks, std::size_t last_segment,
                       const pipeline::TaskGraph& graph)
    : pieces{{0, Recompute::none}, {last_segment, Recompute::none}}, cells(kinds.size()) {
  auto block = blocks.begin();
  for (std::size_t k = 0; k < kinds.size(); ++k) {
    for (const Recompute kind : kinds[k]) {
      const Piece piece{*block++, kind};
      const auto number = static_cast<std::size_t>(std::ranges::find(pieces, piece) - pieces.begin());
      if (number == pieces.size()) pieces.push_back(piece);
      cells[k].resize(pieces.size());
      ++cells[k][number];
    }
  }
  for (Counts& cell : cells) cell.resize(pieces.size());
  cells.front()[0] = cells.back()[1] = 1;

  Counts live(pieces.size());
  for (const pipeline::TaskGraph::Stage& order : graph.stages()) {
    Stage& stage = stages.emplace_back(Stage{Counts(pieces.size()), {}});
    for (const std::size_t k : order.cells) add(stage.held, cells[k], 1);
    for (const std::vector<double>& in_flight : order.peaks) {
      std::ranges::fill(live, 0);
      for (std::size_t chunk = 0; chunk < in_flight.size(); ++chunk)
        add(live, cells[order.cells[chunk]], in_flight[chunk]);
      keep_unless_covered(stage.peaks, live);
    }
  }
}

}  // namespace shardwright::cost
