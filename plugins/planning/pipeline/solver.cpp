#include "pipeline/solver.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <shardwright/work.hpp>

#include "pipeline/lower_bound.hpp"
#include "pipeline/search/annealer.hpp"
#include "pipeline/search/leanest.hpp"

namespace shardwright::pipeline {
namespace {

/// A round is a tournament: many short chains explore, and ever fewer go on from the best results so far.
struct Phase {
  std::size_t chains;
  double share_of_budget;
  /// The chains start at heats from this down to `coolest`, since no one heat suits all problems.
  double hottest;
  double coolest;
};
constexpr std::array phases{Phase{8, 0.5, 4, 0.2}, Phase{3, 0.3, 0.5, 0.5}, Phase{2, 0.2, 0.3, 0.1}};

/// Of several rules, this many get the whole search; the others only a short one.
constexpr std::size_t finalists = 3;

/// In nodes timed. More chunks make a rougher landscape, and get more. It grows less than in proportion to the
/// micro-batches, and stops growing at several seconds.
double budget_of_round(const Problem& problem, const TaskGraph& graph) {
  const auto cells = static_cast<double>(graph.cells());
  const auto chunks = static_cast<double>(std::min<std::int64_t>(graph.shape().chunks, 3));
  const double choices = std::max({cells * chunks, static_cast<double>(problem.layers()), 16.0});
  return std::min(8e5 * choices + 80 * cells * static_cast<double>(graph.size()), 5e9);
}

struct Candidate {
  const RecomputeRule* rule = nullptr;
  Leanest leanest;
  Annealed fastest;
};

class Search {
 public:
  Search(const Problem& problem, const TaskGraph& graph, double share, Work& work)
      : problem_(problem), graph_(graph), work_(work), budget_(share * budget_of_round(problem, graph)) {}

  std::vector<Candidate> start(const std::vector<RecomputeRule>& rules) const {
    std::vector<Candidate> candidates(rules.size());
    parallel_for(rules.size(), work_.threads(), [&](std::size_t r, std::size_t /*thread*/) {
      Menus menus(problem_, rules[r]);
      candidates[r] = {&rules[r], find_leanest(problem_, graph_, menus, work_), {}};
    });
    return candidates;
  }

  void keep_finalists(std::vector<Candidate>& candidates) const {
    const double budget = candidates.size() > finalists ? budget_ / 16 : 0;
    parallel_for(candidates.size(), work_.threads(), [&](std::size_t c, std::size_t /*thread*/) {
      Candidate& own = candidates[c];
      own.fastest = anneal(problem_, graph_, *own.rule, own.leanest.sketch, {0, budget, 1}, work_);
    });
    std::ranges::stable_sort(candidates, {}, step_time_of);
    candidates.resize(std::min(candidates.size(), finalists));
  }

  void improve(Candidate& candidate, std::int64_t rounds) const {
    std::uint64_t seed = 1;
    for (std::int64_t round = 0; round < rounds; ++round) {
      std::vector<Annealed> leaders{candidate.fastest};
      for (const Phase& phase : phases) {
        std::vector<Annealed> results(phase.chains);
        const auto chains = static_cast<double>(phase.chains);
        parallel_for(phase.chains, work_.threads(), [&](std::size_t chain, std::size_t /*thread*/) {
          const double cooling = std::pow(phase.coolest / phase.hottest, static_cast<double>(chain) / (chains - 1));
          results[chain] =
              anneal(problem_, graph_, *candidate.rule, leaders[chain % leaders.size()].sketch,
                     {seed + chain, budget_ * phase.share_of_budget / chains, phase.hottest * cooling}, work_);
        });
        seed += phase.chains;
        std::ranges::stable_sort(results, {}, &Annealed::step_time);
        leaders = std::move(results);
      }
      candidate.fastest = leaders.front();
    }
  }

  /// The search keeps its own books on time and memory, so its result is simulated again from the plan alone.
  ScoredPlan scored(const RecomputeRule& rule, const Sketch& sketch) const {
    Menus menus(problem_, rule);
    StagePlan plan = Draft(problem_, graph_, menus, sketch).plan();
    Score score = simulate(problem_, graph_, plan);
    return {std::move(plan), std::move(score)};
  }

  static double step_time_of(const Candidate& candidate) { return candidate.fastest.step_time; }

 private:
  const Problem& problem_;
  const TaskGraph& graph_;
  Work& work_;
  double budget_;
};

}  // namespace

Solution solve(const Problem& problem, const TaskGraph& graph, const SolverOptions& options, Work& work) {
  require_fillable(problem, graph.cells());
  if (options.effort > max_effort) {
    throw Error(fmt::format("an effort of {} is too much", options.effort),
                {.works = fmt::format("--effort up to {}", max_effort)});
  }
  const Search search(problem, graph, options.share, work);
  std::vector<Candidate> candidates = search.start(options.rules);
  const auto peak_of = [](const Candidate& candidate) { return candidate.leanest.peak_mb; };
  const auto leanest = std::ranges::min_element(candidates, {}, peak_of);
  if (leanest == candidates.end() || peak_of(*leanest) >= inexpressible_mb) {
    throw Error("the target can express no plan for these layers",
                {.cause = "the bodies offer no kinds of recomputation that it can combine",
                 .works = "`memory_activation` for every body"});
  }
  const auto overflows = [&](const Candidate& candidate) { return !candidate.leanest.fits(problem); };
  if (overflows(*leanest)) {
    return {.best = search.scored(*leanest->rule, leanest->leanest.sketch),
            .least_memory_proven = std::ranges::all_of(candidates, &Leanest::proven, &Candidate::leanest)};
  }
  std::erase_if(candidates, overflows);
  search.keep_finalists(candidates);
  for (Candidate& candidate : candidates) search.improve(candidate, options.effort);
  const Candidate& winner = *std::ranges::min_element(candidates, {}, Search::step_time_of);
  Solution solution{search.scored(*winner.rule, winner.fastest.sketch)};
  if (!solution.best.score.fits) throw std::logic_error("the search returned a plan that does not fit");
  solution.lower_bound = lower_bound(problem, graph, solution.best.score.step_time);
  return solution;
}

ScoredPlan even_split(const Problem& problem, const TaskGraph& graph) {
  require_fillable(problem, graph.cells());
  const std::vector<std::size_t> owners = problem.body_of_each_layer();
  const auto rank = [](const Score& score) {
    return std::pair(!score.fits, score.fits ? score.step_time : score.peak_mb());
  };
  std::optional<ScoredPlan> best;
  for (const Recompute wanted : recompute_kinds) {
    std::vector<CellKinds> cells;
    std::size_t layer = 0;
    for (const int size : even_sizes(problem, graph.cells())) {
      for (Recompute& kind : cells.emplace_back(size)) {
        const RecomputeProfile& profile = problem.bodies[owners[layer++]].recompute;
        kind = wanted > profile.most() ? profile.most() : profile.costs.lower_bound(wanted)->first;
      }
    }
    StagePlan plan = plan_from(problem, cells);
    Score score = simulate(problem, graph, plan);
    if (!best || rank(score) < rank(best->score)) best = {std::move(plan), std::move(score)};
  }
  return *best;
}

}  // namespace shardwright::pipeline
