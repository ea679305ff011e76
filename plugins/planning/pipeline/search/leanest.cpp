#include "pipeline/search/leanest.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "pipeline/simulator.hpp"

namespace shardwright::pipeline {
namespace {

constexpr int annealing_attempts = 24;
constexpr int annealing_moves_per_cell = 2000;
constexpr std::int64_t max_proof_steps = 20'000'000;
constexpr std::int64_t max_choices_weighed = 30'000'000;

std::vector<double> stage_peaks(const Draft& draft, const TaskGraph& graph) {
  std::vector<double> peaks;
  for (std::size_t s = 0; s < graph.stages().size(); ++s) peaks.push_back(draft.peak_mb(s));
  return peaks;
}

/// Anneals on how far the stages stand above a level just under the best peak so far. Unlike the highest peak,
/// that rewards relieving one of several equally full stages.
void anneal_memory(const Problem& problem, const TaskGraph& graph, Menus& menus, int attempt, Leanest& best) {
  Draft draft(problem, graph, menus, best.sketch);
  std::vector<double> peaks = stage_peaks(draft, graph);
  std::vector<double> trial;
  const auto excess = [&](const std::vector<double>& of) {
    double sum = 0;
    for (const double peak : of) sum += std::max(0.0, peak / best.peak_mb - 0.9999);
    return sum;
  };
  const double layer_share = static_cast<double>(peaks.size()) / static_cast<double>(problem.layers());
  const auto moves = static_cast<int>(annealing_moves_per_cell * std::clamp<std::size_t>(graph.cells(), 8, 128));
  Random random(attempt);
  for (int move = 0; move < moves && !best.fits(problem) && menus.weighed() < max_choices_weighed; ++move) {
    do {
      draft.move_some_layers(random);
    } while (random.one_in(4));
    for (const std::size_t k : draft.touched()) draft.choose(k, draft[k].menu->leanest());
    trial = peaks;
    for (const std::size_t k : draft.touched()) trial[graph.stage_of(k)] = draft.peak_mb(graph.stage_of(k));
    const double temperature = 0.2 * layer_share * std::pow(0.05, static_cast<double>(move) / moves);
    if (excess(trial) > excess(peaks) + temperature * random.exponential()) {
      draft.undo();
      continue;
    }
    draft.keep();
    peaks.swap(trial);
    if (const double peak = std::ranges::max(peaks); peak < best.peak_mb) best = {draft.sketch(), peak};
  }
}

/// Tries every way to fill the cells in order that could stay under the best peak so far.
class Exhaustion {
 public:
  Exhaustion(const Problem& problem, const TaskGraph& graph, Menus& menus, Leanest& best)
      : problem_(problem), graph_(graph), menus_(menus), best_(best), layers_(static_cast<int>(problem.layers())) {
    for (std::size_t s = 0; s < graph.stages().size(); ++s)
      held_.emplace_back(graph.stages()[s].peaks.size(), fixed_memory_mb(problem, graph, s));
    const std::vector<std::size_t> owners = problem.body_of_each_layer();
    lightest_from_.assign(layers_ + 1, {inexpressible_mb, inexpressible_mb});
    for (int layer = layers_ - 1; layer >= 0; --layer) {
      const Body& body = problem.bodies[owners[layer]];
      Weight& lightest = lightest_from_[layer] = lightest_from_[layer + 1];
      lightest.parameter_mb = std::min(lightest.parameter_mb, body.parameter_mb);
      for (const auto& entry : body.recompute.costs)
        lightest.activation_mb = std::min(lightest.activation_mb, entry.second.activation_mb);
    }
  }

  /// Whether it got through them all.
  bool run() {
    fill(0);
    return !must_stop();
  }

 private:
  struct Weight {
    double parameter_mb;
    double activation_mb;
  };

  double ceiling() const { return best_.peak_mb * (1 - 1e-12) - memory_slack_mb; }
  bool must_stop() const {
    return steps_ > max_proof_steps || menus_.weighed() > max_choices_weighed || best_.fits(problem_);
  }

  /// At most how many layers the stage's unfilled cells could take, were each as light as can be. -1 if it is over.
  double capacity(std::size_t s, const Weight& lightest) {
    const TaskGraph::Stage& stage = graph_.stages()[s];
    double most = layers_;
    for (std::size_t p = 0; p < stage.peaks.size(); ++p) {
      double room = ceiling() - held_[s][p];
      double required = 0;
      double cheapest = -1;
      for (std::size_t c = 0; c < stage.cells.size(); ++c) {
        ++steps_;
        if (stage.cells[c] < sizes_.size()) continue;
        const double each = lightest.parameter_mb + stage.peaks[p][c] * lightest.activation_mb;
        const int fewest = fewest_layers(stage.cells[c], graph_.cells());
        room -= fewest * each;
        required += fewest;
        if (cheapest < 0 || each < cheapest) cheapest = each;
      }
      if (room < 0) return -1;
      if (cheapest != 0) most = std::min(most, cheapest < 0 ? 0 : required + std::floor(room / cheapest));
    }
    return most;
  }

  bool could_hold_the_rest(int first) {
    double total = 0;
    for (std::size_t s = 0; s < held_.size(); ++s) {
      const double layers = capacity(s, lightest_from_[first]);
      if (layers < 0) return false;
      total += layers;
    }
    return total >= layers_ - first;
  }

  double highest() const {
    double peak = 0;
    for (const std::vector<double>& stage : held_) peak = std::max(peak, std::ranges::max(stage));
    return peak;
  }

  void fill(int first) {
    if (must_stop() || !could_hold_the_rest(first)) return;
    const std::size_t cell = sizes_.size();
    if (cell == graph_.cells()) {
      best_ = {{sizes_}, highest()};
      return;
    }
    if (dead_ends_.contains({cell, first})) return;
    const std::size_t s = graph_.stage_of(cell);
    const std::vector<double> before = held_[s];
    const int later_cells = static_cast<int>(graph_.cells() - cell) - 1;
    const int most = layers_ - first - std::max(0, later_cells - 1);
    for (int count = later_cells == 0 ? most : fewest_layers(cell, graph_.cells()); count <= most; ++count) {
      const Menu& menu = menus_.of(first, count);
      for (std::size_t p = 0; p < before.size(); ++p) {
        held_[s][p] = before[p] + menu.parameter_mb +
                      graph_.stages()[s].peaks[p][graph_.chunk_of(cell)] * menu.choices.back().activation_mb;
      }
      if (std::ranges::max(held_[s]) > ceiling()) break;
      sizes_.push_back(count);
      fill(first + count);
      sizes_.pop_back();
    }
    held_[s] = before;
    // With one chunk, the stages to come owe nothing to those before, unless one of those is now what is too full.
    if (graph_.shape().chunks == 1 && highest() <= ceiling()) dead_ends_.emplace(cell, first);
  }

  const Problem& problem_;
  const TaskGraph& graph_;
  Menus& menus_;
  Leanest& best_;
  int layers_;
  /// [stage][peak]
  std::vector<std::vector<double>> held_;
  std::vector<Weight> lightest_from_;
  std::vector<int> sizes_;
  std::set<std::pair<std::size_t, int>> dead_ends_;
  std::int64_t steps_ = 0;
};

}  // namespace

// A quarter of the slack here and half in the annealer, so that what fits one still fits the next after rounding.
bool Leanest::fits(const Problem& problem) const { return peak_mb <= problem.limit_mb + memory_slack_mb / 4; }

Leanest find_leanest(const Problem& problem, const TaskGraph& graph, Menus& menus, Work& work) {
  Leanest best{{even_sizes(problem, graph.cells())}};
  best.peak_mb = std::ranges::max(stage_peaks(Draft(problem, graph, menus, best.sketch), graph));
  for (int attempt = 0; attempt < annealing_attempts && !best.proven && !best.fits(problem); ++attempt) {
    anneal_memory(problem, graph, menus, attempt, best);
    // The first result is mostly the least, and quick to prove so. A later one is a lower ceiling to try again with.
    if (attempt == 0 || attempt + 1 == annealing_attempts) best.proven = Exhaustion(problem, graph, menus, best).run();
    work.advance(0);
  }
  return best;
}

}  // namespace shardwright::pipeline
