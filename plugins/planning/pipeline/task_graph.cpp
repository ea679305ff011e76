#include "pipeline/task_graph.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright::pipeline {
namespace {

constexpr std::uint32_t pending = std::numeric_limits<std::uint32_t>::max();

std::string describe(const Task& task) {
  constexpr std::array names{"forward", "backward", "input gradient", "weight gradient"};
  return fmt::format("the {} of micro-batch {} in cell {}", names.at(static_cast<std::size_t>(task.pass)),
                     task.micro_batch, task.cell);
}

/// The node that delivers each activation and each gradient, once it is known.
class Deliveries {
 public:
  explicit Deliveries(const PipelineShape& shape)
      : cells_(shape.stages * shape.chunks),
        batches_(shape.micro_batches),
        activations_(cells_ * batches_, pending),
        gradients_(activations_) {}

  std::uint32_t input_of(const Task& task) const {
    const std::size_t at = index(task);
    if (task.pass == Pass::forward) return task.cell == 0 ? 0 : activations_[at - batches_];
    if (task.pass == Pass::weight_gradient) return gradients_[at];
    return task.cell + 1 == cells_ ? activations_[at] : gradients_[at + batches_];
  }

  void record(const Task& task, std::uint32_t node) {
    if (task.pass == Pass::weight_gradient) return;
    (task.pass == Pass::forward ? activations_ : gradients_)[index(task)] = node;
  }

 private:
  std::size_t index(const Task& task) const { return task.cell * batches_ + task.micro_batch; }

  std::int64_t cells_;
  std::int64_t batches_;
  std::vector<std::uint32_t> activations_;
  std::vector<std::uint32_t> gradients_;
};

bool lies_midway(const std::vector<double>& before, const std::vector<double>& point,
                 const std::vector<double>& after) {
  for (std::size_t c = 0; c < point.size(); ++c) {
    if (before[c] + after[c] != 2 * point[c]) return false;
  }
  return true;
}

}  // namespace

void require_within_limits(const PipelineShape& shape) {
  const auto [stages, chunks, batches] = shape;
  if (std::min({stages, chunks, batches}) >= 1 && stages <= max_stages && chunks <= max_chunks &&
      batches <= max_forwards / (stages * chunks)) {
    return;
  }
  throw Error(fmt::format("cannot simulate pp = {}, vpp = {} with {} micro-batches", stages, chunks, batches),
              {.works = fmt::format("pp up to {}, vpp up to {}, and pp × vpp × micro-batches up to {}", max_stages,
                                    max_chunks, with_commas(max_forwards))});
}

TaskGraph::TaskGraph(const Schedule& schedule, std::string name, const PipelineShape& shape)
    : name_(std::move(name)), shape_(shape) {
  require_within_limits(shape);
  if (const std::int64_t fixed = schedule.fixed_chunks(); fixed != 0 && fixed != shape.chunks) {
    throw Error(
        fmt::format("the schedule `{}` has {} on each stage, not {}", name_, plural(fixed, "chunk"), shape.chunks),
        {.works = fmt::format("--vpp {}, or another --schedule", fixed)});
  }
  stages_.resize(shape.stages);
  for (std::int64_t s = 0; s < shape.stages; ++s) stages_[s].tasks = schedule.order(shape, s);
  place_cells();
  require_complete();
  link();
  for (Stage& stage : stages_) find_peaks(stage);
}

void TaskGraph::refuse_order(const std::string& cause) const {
  throw Error(fmt::format("the schedule `{}` does not list a whole step", name_), {.cause = cause});
}

void TaskGraph::place_cells() {
  const std::size_t nowhere = stages_.size();
  stage_of_.assign(shape_.stages * shape_.chunks, nowhere);
  for (std::size_t s = 0; s < stages_.size(); ++s) {
    for (const Task& task : stages_[s].tasks) {
      if (task.pass > Pass::weight_gradient) refuse_order("a task is of no known pass");
      if (task.cell < 0 || task.cell >= std::ssize(stage_of_) || task.micro_batch < 0 ||
          task.micro_batch >= shape_.micro_batches) {
        refuse_order(describe(task) + " is out of range");
      }
      std::size_t& holder = stage_of_[task.cell];
      if (holder != nowhere && holder != s)
        refuse_order(fmt::format("cell {} is on stages {} and {}", task.cell, holder, s));
      holder = s;
      splits_backward_ |= task.pass == Pass::input_gradient;
    }
  }
  for (std::size_t k = 0; k < cells(); ++k) {
    if (stage_of_[k] == nowhere) refuse_order(fmt::format("no stage runs cell {}", k));
    chunk_of_.push_back(stages_[stage_of_[k]].cells.size());
    stages_[stage_of_[k]].cells.push_back(k);
  }
  if (stage_of_.front() != 0) refuse_order("cell 0 is not on stage 0");
  for (std::size_t s = 0; s < stages_.size(); ++s) {
    if (std::ssize(stages_[s].cells) != shape_.chunks)
      refuse_order(fmt::format("stage {} has {} cells, not {}", s, stages_[s].cells.size(), shape_.chunks));
  }
}

void TaskGraph::require_complete() const {
  // A bit each for the forward, the input's gradient and the weights'. A backward is the last two.
  constexpr std::array<std::uint8_t, 4> bits_of_pass{0b001, 0b110, 0b010, 0b100};
  const std::int64_t batches = shape_.micro_batches;
  std::vector<std::uint8_t> listed(cells() * batches);
  for (const Stage& stage : stages_) {
    for (std::size_t t = 0; t < stage.tasks.size(); ++t) {
      const Task& task = stage.tasks[t];
      const std::uint8_t bits = bits_of_pass[static_cast<std::size_t>(task.pass)];
      std::uint8_t& seen = listed[task.cell * batches + task.micro_batch];
      if ((seen & bits) != 0) refuse_order(describe(task) + " is listed twice");
      seen |= bits;
      if (task.paired_with_next && (t + 1 == stage.tasks.size() || stage.tasks[t + 1].paired_with_next))
        refuse_order(describe(task) + " has no single task to pair with");
    }
  }
  const auto gap = std::ranges::find_if(listed, [](std::uint8_t seen) { return seen != 0b111; }) - listed.begin();
  if (gap != std::ssize(listed))
    refuse_order(fmt::format("a pass of micro-batch {} in cell {} is missing", gap % batches, gap / batches));
}

void TaskGraph::link() {
  Deliveries deliveries(shape_);
  nodes_.push_back({0, 0, 0});
  const auto advance = [&](Stage& stage) {
    const std::size_t next = stage.nodes.size();
    if (next == stage.tasks.size()) return false;
    const auto together = std::span(stage.tasks).subspan(next, stage.tasks[next].paired_with_next ? 2 : 1);
    if (std::ranges::any_of(together, [&](const Task& task) { return deliveries.input_of(task) == pending; }))
      return false;
    std::uint32_t last = next == 0 ? 0 : stage.nodes.back();
    const auto append = [&](std::uint32_t input, std::size_t slot) {
      nodes_.push_back({last, input, static_cast<std::uint32_t>(slot)});
      return last = static_cast<std::uint32_t>(nodes_.size() - 1);
    };
    if (together.size() > 1) append(deliveries.input_of(together.back()), 0);
    for (const Task& task : together)
      stage.nodes.push_back(append(deliveries.input_of(task), Durations::slot(task.cell, task.pass)));
    for (const Task& task : together) deliveries.record(task, last);
    return true;
  };
  // One task from each stage in turn: neighbouring nodes then seldom wait for each other, and time() runs faster.
  for (bool moved = true; moved;) {
    moved = false;
    for (Stage& stage : stages_) moved |= advance(stage);
  }
  std::vector<std::string> stuck;
  for (std::size_t s = 0; s < stages_.size(); ++s) {
    if (const Stage& stage = stages_[s]; stage.nodes.size() < stage.tasks.size())
      stuck.push_back(fmt::format("stage {} cannot start {}", s, describe(stage.tasks[stage.nodes.size()])));
  }
  if (stuck.empty()) return;
  const std::int64_t spare = shape_.micro_batches % shape_.stages;
  throw Error(fmt::format("the schedule `{}` deadlocks with {} micro-batches on {} stages", name_, shape_.micro_batches,
                          shape_.stages),
              {.cause = some_of(stuck, 2),
               .works = spare == 0 ? "another --schedule"
                                   : fmt::format("another --schedule, or a multiple of pp: --micro-batches {}",
                                                 shape_.micro_batches - spare + shape_.stages)});
}

void TaskGraph::find_peaks(Stage& stage) const {
  std::vector<double> live(stage.cells.size());
  // Of three peaks in a line, the middle one is never the highest, whatever the chunks weigh.
  std::set<std::vector<double>, std::greater<>> corners;
  std::vector<double> older;
  std::vector<double> old;
  bool rising = false;
  for (const Task& task : stage.tasks) {
    const int change = change_in_flight(task.pass);
    if (change < 0 && rising) {
      if (!old.empty() && (older.empty() || old == live || !lies_midway(older, old, live))) corners.insert(old);
      older.swap(old);
      old = live;
    }
    if (change != 0) rising = change > 0;
    live[chunk_of_[task.cell]] += change;
  }
  corners.insert(old);
  // In falling order, so whatever covers a corner comes before it.
  for (const std::vector<double>& corner : corners) {
    const auto covers = [&](const auto& kept) { return std::ranges::equal(kept, corner, std::greater_equal<>()); };
    if (std::ranges::none_of(stage.peaks, covers)) stage.peaks.push_back(corner);
  }
}

double TaskGraph::time(const Durations& durations, std::vector<double>& finish) const {
  finish.resize(nodes_.size());
  finish[0] = 0;
  for (std::size_t n = 1; n < nodes_.size(); ++n) {
    const Node& node = nodes_[n];
    finish[n] = std::max(finish[node.previous], finish[node.input]) + durations[node.slot];
  }
  return finish[last_to_finish(finish)];
}

std::uint32_t TaskGraph::last_to_finish(const std::vector<double>& finish) const {
  return std::ranges::max_element(stages_, {}, [&](const Stage& stage) { return finish[stage.nodes.back()]; })
      ->nodes.back();
}

void TaskGraph::count_critical_path(const std::vector<double>& finish, std::span<double> counts) const {
  std::ranges::fill(counts, 0);
  for (std::uint32_t n = last_to_finish(finish); n != 0;) {
    const Node& node = nodes_[n];
    ++counts[node.slot];
    n = finish[node.previous] >= finish[node.input] ? node.previous : node.input;
  }
}

}  // namespace shardwright::pipeline
