#include "pipeline/search/annealer.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <shardwright/text.hpp>

#include "pipeline/search/known_paths.hpp"

namespace shardwright::pipeline {
namespace {

// What the other work costs, in nodes timed.
constexpr double cost_of_edit = 60;
constexpr double cost_of_edited_cell = 40;
constexpr double cost_of_peak_term = 3;
constexpr double cost_of_menu_choice = 40;

constexpr double final_heat = 0.01;
constexpr int temperature_steps = 200;

class Annealer {
 public:
  Annealer(const Problem& problem, const TaskGraph& graph, const RecomputeRule& rule, const Sketch& start,
           std::uint64_t seed)
      : problem_(problem),
        graph_(graph),
        menus_(problem, rule),
        draft_(problem, graph, menus_, start),
        random_(seed),
        kept_(graph.cells()),
        trial_(graph.cells()),
        paths_(kept_.size()),
        order_(graph.shape().chunks) {
    std::iota(order_.begin(), order_.end(), 0);
    for (std::size_t s = 0; s < graph.stages().size(); ++s) refit(s);
    draft_.keep();
    for (std::size_t k = 0; k < graph.cells(); ++k) draft_.write_durations(k, kept_);
    trial_ = kept_;
    step_time_ = graph.time(kept_, finish_);
    best_ = {draft_.sketch(), step_time_};
  }

  Annealed run(const Annealing& annealing, Work& work) {
    double layer_time = 0;
    for (std::size_t k = 0; k < graph_.cells(); ++k)
      layer_time += kept_[Durations::slot(k, Pass::forward)] + kept_[Durations::slot(k, Pass::backward)];
    layer_time /= static_cast<double>(problem_.layers());
    for (int step = 1; step <= temperature_steps; ++step) {
      const double progress = static_cast<double>(step) / temperature_steps;
      const double temperature = layer_time * annealing.heat * std::pow(final_heat / annealing.heat, progress);
      while (spent() < annealing.budget * progress) try_an_edit(temperature);
      work.advance(0);
    }
    return best_;
  }

 private:
  double spent() const {
    return spent_ + cost_of_menu_choice * static_cast<double>(menus_.weighed()) + static_cast<double>(paths_.terms());
  }

  /// Moves a cell along its menu, mostly by a little.
  void nudge(std::size_t cell) {
    const int direction = random_.one_in(2) ? 1 : -1;
    const int last = draft_[cell].menu->leanest();
    const int distance = 1 + random_.below(1 + random_.below(last + 1));
    draft_.choose(cell, std::clamp(draft_[cell].choice + direction * distance, 0, last));
  }

  /// Whether that made the stage fit.
  bool take_fastest_that_fits(std::size_t cell) {
    const TaskGraph::Stage& stage = graph_.stages()[graph_.stage_of(cell)];
    spent_ += cost_of_peak_term * static_cast<double>(stage.peaks.size() * stage.cells.size());
    const double allowance = draft_.allowance_mb(cell);
    draft_.choose(cell, draft_[cell].menu->fastest_within(allowance));
    return draft_[cell].chosen().activation_mb <= allowance;
  }

  /// Draws the order in which a stage's chunks adapt to an edit. `last` goes after the others.
  void shuffle_chunks(std::size_t last) {
    for (std::size_t i = 1; i < order_.size(); ++i) std::swap(order_[i], order_[random_.below(i + 1)]);
    if (const auto found = std::ranges::find(order_, last); found != order_.end()) std::swap(*found, order_.back());
  }

  /// Has the stage's cells recompute just enough to fit. False if it cannot.
  bool refit(std::size_t stage) {
    const std::vector<std::size_t>& cells = graph_.stages()[stage].cells;
    std::size_t at_leanest = 0;
    while (at_leanest < cells.size() && !take_fastest_that_fits(cells[order_[at_leanest]])) ++at_leanest;
    if (at_leanest == cells.size()) return false;
    for (std::size_t i = 1; i < cells.size(); ++i) {
      const std::size_t cell = cells[order_[(at_leanest + i) % cells.size()]];
      if (draft_[cell].choice > 0) take_fastest_that_fits(cell);
    }
    return true;
  }

  void move_layers() {
    do {
      draft_.move_some_layers(random_);
    } while (random_.one_in(4));
    for (const std::size_t k : draft_.touched()) {
      if (random_.one_in(3)) nudge(k);
    }
    shuffle_chunks(order_.size());
  }

  /// Shifts recomputation between the chunks of one stage.
  void trade_within_stage() {
    const std::size_t cell = random_.below(graph_.cells());
    nudge(cell);
    if (random_.one_in(2)) nudge(graph_.stages()[graph_.stage_of(cell)].cells[random_.below(order_.size())]);
    shuffle_chunks(graph_.chunk_of(cell));
  }

  /// A random run of stages that includes this one, often all of them.
  std::span<const TaskGraph::Stage> stages_around(std::size_t stage) {
    const std::size_t stages = graph_.stages().size();
    const std::size_t begin = random_.one_in(2) ? 0 : random_.below(stage + 1);
    const std::size_t end = random_.one_in(2) ? stages : stages - random_.below(stages - stage);
    return std::span(graph_.stages()).subspan(begin, end - begin);
  }

  /// Has a run of stages each move a layer between the same two chunks, or exchange those chunks' sizes.
  void shift_between_chunks() {
    const std::size_t from = random_.below(order_.size());
    const std::size_t to = (from + 1 + random_.below(order_.size() - 1)) % order_.size();
    const bool exchanges = random_.one_in(2);
    for (const TaskGraph::Stage& stage : stages_around(random_.below(graph_.stages().size()))) {
      const int layers = exchanges ? draft_[stage.cells[from]].count - draft_[stage.cells[to]].count : 1;
      for (int i = 0; i < layers; ++i) draft_.move_layer(stage.cells[from], stage.cells[to]);
      for (int i = 0; i > layers; --i) draft_.move_layer(stage.cells[to], stage.cells[from]);
      spent_ += cost_of_edited_cell * std::abs(layers);
    }
    shuffle_chunks(order_.size());
  }

  /// Gives one chunk the same backward time on a run of stages. A chunk goes at the pace of its slowest cell, so
  /// slowing all of them costs little more than slowing one, and no edit to a single stage finds that.
  void level_chunk() {
    const std::size_t model = random_.below(graph_.cells());
    const std::size_t chunk = graph_.chunk_of(model);
    if (!random_.one_in(3)) nudge(model);
    const double level = draft_[model].chosen().backward_time;
    for (const TaskGraph::Stage& stage : stages_around(graph_.stage_of(model))) {
      const std::size_t cell = stage.cells[chunk];
      draft_.choose(cell, draft_[cell].menu->leanest_within(level));
    }
    shuffle_chunks(chunk);
  }

  /// Whether the edited draft fits.
  bool edit() {
    const int percent = order_.size() > 1 ? random_.below(100) : 100;
    if (percent < 4) {
      shift_between_chunks();
    } else if (percent < 14) {
      level_chunk();
    } else if (percent < 40) {
      trade_within_stage();
    } else {
      move_layers();
    }
    spent_ += cost_of_edit + cost_of_edited_cell * static_cast<double>(draft_.touched().size());
    edited_stages_.clear();
    for (const std::size_t k : draft_.touched()) {
      if (!contains(edited_stages_, graph_.stage_of(k))) edited_stages_.push_back(graph_.stage_of(k));
    }
    return std::ranges::all_of(edited_stages_, [&](std::size_t stage) { return refit(stage); });
  }

  void try_an_edit(double temperature) {
    if (!edit() || std::ranges::none_of(draft_.touched(), [&](std::size_t k) { return draft_.differs(k); })) {
      draft_.undo();
      return;
    }
    // Drawn before the edit is timed, so that a lower bound can already turn it down.
    const double acceptable = step_time_ + temperature * random_.exponential();
    paths_.begin_trial();
    const Pass last_pass = graph_.splits_backward() ? Pass::weight_gradient : Pass::backward;
    for (const std::size_t k : draft_.touched()) {
      draft_.write_durations(k, trial_);
      for (auto slot = Durations::slot(k, Pass::forward); slot <= Durations::slot(k, last_pass); ++slot)
        paths_.lengthen(slot, trial_[slot] - kept_[slot]);
    }
    const double at_least = paths_.longest(acceptable);
    double step_time = at_least;
    if (at_least <= acceptable) {
      step_time = graph_.time(trial_, finish_);
      spent_ += static_cast<double>(graph_.size());
    }
    step_time <= acceptable ? accept(step_time) : reject();
    if (step_time > at_least * (1 + 1e-10)) paths_.learn(graph_, finish_, kept_);
  }

  void accept(double step_time) {
    for (const std::size_t k : draft_.touched()) copy_cell(k, trial_, kept_);
    draft_.keep();
    paths_.keep_trial();
    step_time_ = step_time;
    if (step_time < best_.step_time) best_ = {draft_.sketch(), step_time};
  }

  void reject() {
    for (const std::size_t k : draft_.touched()) copy_cell(k, kept_, trial_);
    draft_.undo();
  }

  static void copy_cell(std::size_t cell, const Durations& from, Durations& to) {
    to.set(cell, from[Durations::slot(cell, Pass::forward)], from[Durations::slot(cell, Pass::backward)]);
  }

  const Problem& problem_;
  const TaskGraph& graph_;
  Menus menus_;
  Draft draft_;
  Random random_;
  Durations kept_;
  Durations trial_;
  KnownPaths paths_;
  double step_time_ = 0;
  Annealed best_;
  double spent_ = 0;
  // Scratch space, kept to spare the allocations.
  std::vector<double> finish_;
  std::vector<std::size_t> order_;
  std::vector<std::size_t> edited_stages_;
};

}  // namespace

Annealed anneal(const Problem& problem, const TaskGraph& graph, const RecomputeRule& rule, const Sketch& start,
                const Annealing& annealing, Work& work) {
  return Annealer(problem, graph, rule, start, annealing.seed).run(annealing, work);
}

}  // namespace shardwright::pipeline
