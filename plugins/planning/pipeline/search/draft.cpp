#include "pipeline/search/draft.hpp"

#include <algorithm>
#include <limits>
#include <shardwright/text.hpp>

#include "pipeline/simulator.hpp"

namespace shardwright::pipeline {

double fixed_memory_mb(const Problem& problem, const TaskGraph& graph, std::size_t stage) {
  return problem.constant_mb + (stage == graph.stage_of(0) ? problem.head.parameter_mb : 0) +
         (stage == graph.stage_of(graph.cells() - 1) ? problem.tail.parameter_mb : 0);
}

Draft::Draft(const Problem& problem, const TaskGraph& graph, Menus& menus, const Sketch& sketch)
    : problem_(problem), graph_(graph), menus_(menus), shifted_begin_(graph.cells()) {
  for (std::size_t s = 0; s < graph.stages().size(); ++s) fixed_mb_.push_back(fixed_memory_mb(problem, graph, s));
  int first = 0;
  for (const int count : sketch.sizes) {
    const Menu& menu = menus.of(first, count);
    cells_.push_back({first, count, &menu, sketch.choices.empty() ? menu.leanest() : sketch.choices[cells_.size()]});
    first += count;
  }
  kept_ = cells_;
}

Sketch Draft::sketch() const {
  Sketch sketch;
  for (const Cell& cell : cells_) {
    sketch.sizes.push_back(cell.count);
    sketch.choices.push_back(cell.choice);
  }
  return sketch;
}

StagePlan Draft::plan() const {
  std::vector<CellKinds> kinds;
  for (const Cell& cell : cells_) kinds.push_back(cell.menu->kinds(cell.choice));
  return plan_from(problem_, kinds);
}

double Draft::resident_mb(std::size_t stage) const {
  double sum = fixed_mb_[stage];
  for (const std::size_t k : graph_.stages()[stage].cells) sum += cells_[k].menu->parameter_mb;
  return sum;
}

double Draft::peak_mb(std::size_t stage) const {
  const TaskGraph::Stage& own = graph_.stages()[stage];
  double most = 0;
  for (const std::vector<double>& live : own.peaks) {
    double held = 0;
    for (std::size_t c = 0; c < live.size(); ++c) held += live[c] * cells_[own.cells[c]].chosen().activation_mb;
    most = std::max(most, held);
  }
  return resident_mb(stage) + most;
}

double Draft::allowance_mb(std::size_t cell) const {
  const std::size_t chunk = graph_.chunk_of(cell);
  const TaskGraph::Stage& own = graph_.stages()[graph_.stage_of(cell)];
  const double room = problem_.limit_mb + memory_slack_mb / 2 - resident_mb(graph_.stage_of(cell));
  double allowance = std::numeric_limits<double>::infinity();
  for (const std::vector<double>& live : own.peaks) {
    double left = room;
    for (std::size_t c = 0; c < live.size(); ++c) {
      if (c != chunk) left -= live[c] * cells_[own.cells[c]].chosen().activation_mb;
    }
    if (left < 0) return -1;
    if (live[chunk] > 0) allowance = std::min(allowance, left / live[chunk]);
  }
  return allowance;
}

void Draft::write_durations(std::size_t cell, Durations& durations) const {
  double forward = cells_[cell].menu->forward_time;
  double backward = cells_[cell].chosen().backward_time;
  for (const auto& [end, layer] : {std::pair(std::size_t{0}, &problem_.head), {cells_.size() - 1, &problem_.tail}}) {
    if (cell != end) continue;
    forward += layer->forward_time;
    backward += layer->backward_time;
  }
  durations.set(cell, forward, backward);
}

void Draft::move_some_layers(Random& random) {
  std::size_t from = random.below(cells_.size());
  std::size_t to = random.below(cells_.size());
  if (random.one_in(4)) {
    to = random.one_in(2) ? from + 1 : from - 1;
  } else if (random.one_in(4)) {
    const auto& same_stage = graph_.stages()[graph_.stage_of(from)].cells;
    to = same_stage[random.below(same_stage.size())];
  }
  move_layer(from, to);
  // Several light layers make up for one heavy one, so the same cell often has to give or take again.
  while (random.one_in(3)) {
    if (random.one_in(2)) from = random.below(cells_.size());
    if (random.one_in(2)) to = random.below(cells_.size());
    move_layer(from, to);
  }
}

void Draft::move_layer(std::size_t from, std::size_t to) {
  if (to == from || to >= cells_.size() || cells_[from].count == fewest_layers(from, cells_.size())) return;
  const auto [low, high] = std::minmax(from, to);
  int first = cells_[low].first;
  for (std::size_t k = low; k <= high; ++k) {
    reshape(k, first, cells_[k].count + (k == to ? 1 : 0) - (k == from ? 1 : 0));
    first += cells_[k].count;
  }
  shifted_begin_ = std::min(shifted_begin_, low);
  shifted_end_ = std::max(shifted_end_, high + 1);
}

void Draft::reshape(std::size_t cell, int first, int count) {
  Cell& own = cells_[cell];
  if (const Menu& menu = menus_.of(first, count); &menu != own.menu) {
    own.choice = own.count == 0 ? 0 : menu.fastest_within(own.chosen().activation_mb * count / own.count + 1e-9);
    own.menu = &menu;
    touch(cell);
  }
  own.first = first;
  own.count = count;
}

void Draft::choose(std::size_t cell, int choice) {
  if (cells_[cell].choice == choice) return;
  cells_[cell].choice = choice;
  touch(cell);
}

void Draft::touch(std::size_t cell) {
  if (!contains(touched_, cell)) touched_.push_back(cell);
}

void Draft::settle(const std::vector<Cell>& from, std::vector<Cell>& to) {
  for (const std::size_t k : touched_) to[k] = from[k];
  for (std::size_t k = shifted_begin_; k < shifted_end_; ++k) to[k] = from[k];
  touched_.clear();
  shifted_begin_ = cells_.size();
  shifted_end_ = 0;
}

}  // namespace shardwright::pipeline
