#include "cost/search.hpp"

#include "cost/balancing.hpp"
#include "pipeline/exporting.hpp"

namespace shardwright::cost {
namespace {

constexpr std::size_t balanced_leaders = 3;
/// Of the time that `balance` takes for one layout.
constexpr double balancing_share = 1.0 / 16;
/// A smaller gain is not worth a pipeline of unequal stages.
constexpr double least_gain = 0.002;

struct Contender {
  Case placed;
  /// The lower bound, until it is simulated.
  double step_s;
  Verdict verdict;
};

using MeshKey = std::array<std::int64_t, 5>;
MeshKey mesh_of(const ParallelConfig& layout) { return {layout.tp, layout.pp, layout.dp, layout.cp, layout.ep}; }

/// The fastest contenders so far.
class Podium {
 public:
  explicit Podium(std::size_t places) : places_(places) {}

  const std::vector<Contender>& standing() const { return standing_; }
  bool is_closed_to(double step_s) const {
    return standing_.size() >= places_ && step_s >= standing_[places_ - 1].step_s;
  }
  bool is_beaten_on_its_mesh(const Contender& one) const {
    return std::ranges::any_of(standing_, [&](const Contender& other) { return beats(other, one); });
  }

  void offer(const Contender& one) {
    if (is_beaten_on_its_mesh(one)) return;
    std::erase_if(standing_, [&](const Contender& other) { return beats(one, other); });
    standing_.insert(std::ranges::upper_bound(standing_, one.step_s, {}, &Contender::step_s), one);
  }

 private:
  static bool beats(const Contender& a, const Contender& b) {
    return a.step_s <= b.step_s && a.verdict <= b.verdict && mesh_of(a.placed.layout) == mesh_of(b.placed.layout);
  }

  std::size_t places_;
  std::vector<Contender> standing_;
};

Candidate candidate_for(Estimator& estimator, const Case& one, const Training& training) {
  return {one, estimator.usual_cells(one.layout, training), estimator.estimate(one, training)};
}

}  // namespace

Ranking rank_layouts(Estimator& estimator, const ConfigSpace& space, std::int64_t gpus, std::size_t top, Work& work) {
  constexpr std::int64_t between_polls = 4096;
  const Training& training = space.training;
  Ranking ranking;
  std::vector<Contender> contenders;
  std::optional<std::pair<double, Case>> leanest;
  Estimate estimate;
  ranking.pruned = space.for_each(estimator, gpus, [&](const ParallelConfig& layout) {
    if (++ranking.estimated % between_polls == 0) work.advance(0);
    const Case one = estimator.usual_case(layout, training);
    estimate_quickly(one, training, estimate);
    if (estimate.verdict != Verdict::overflows) contenders.push_back({one, estimate.time.total(), estimate.verdict});
    if (!leanest || estimate.peak().needed() < leanest->first) leanest = {estimate.peak().needed(), one};
    return true;
  });
  if (contenders.empty() && ranking.pruned > 0) {
    ConfigSpace all = space;
    all.prunes = false;
    return rank_layouts(estimator, all, gpus, top, work);
  }
  if (contenders.empty() && leanest) ranking.nearest_miss = candidate_for(estimator, leanest->second, training);

  std::ranges::stable_sort(contenders, {}, &Contender::step_s);
  Podium podium(top);
  for (Contender& one : contenders) {
    if (podium.is_closed_to(one.step_s)) break;
    if (podium.is_beaten_on_its_mesh(one)) continue;
    work.advance(0);
    ++ranking.simulated;
    one.step_s = estimator.estimate(one.placed, training).time.total();
    podium.offer(one);
  }
  for (const Contender& one : podium.standing()) {
    if (ranking.fitting.size() < top) ranking.fitting.push_back(candidate_for(estimator, one.placed, training));
  }
  return ranking;
}

std::optional<Candidate> balance_leaders(Estimator& estimator, const ConfigSpace& space, const Ranking& ranking,
                                         const Exporter& exporter, Work& work) {
  const Training& training = space.training;
  std::vector<ParallelConfig> leaders;
  for (const Candidate& one : ranking.fitting) {
    if (leaders.size() < balanced_leaders) leaders.push_back(one.placed.layout);
  }
  if (ranking.nearest_miss) leaders.push_back(ranking.nearest_miss->placed.layout);
  double to_beat_s =
      ranking.fitting.empty() ? INFINITY : (1 - least_gain) * ranking.fitting.front().estimate.time.total();

  std::optional<Candidate> best;
  for (const ParallelConfig& layout : leaders) {
    // Frameworks differ in how they interleave a last, short round.
    if (layout.vpp > 1 && layout.micro_batches(training.global_batch) % layout.pp != 0) continue;
    const bool keeps_kind = !space.constraints.recompute.is_null();
    const pipeline::Problem problem =
        problem_for(estimator, layout, training, keeps_kind ? std::vector{layout.recompute} : estimated_kinds);
    const pipeline::TaskGraph& graph = estimator.short_graph(layout, training);
    const bool has_choice = layout.pp > 1 || (!keeps_kind && layout.recompute != Recompute::none);
    if (!has_choice || problem.layers() > pipeline::max_layers || std::ssize(graph.stages()) > problem.layers())
      continue;
    pipeline::SolverOptions options{.share = balancing_share};
    options.rules = rules_of(exporter, problem, graph);
    Cells cells = cells_of(solve(problem, graph, options, work).best.plan);
    const Case one = estimator.case_with(cells, layout, training);
    Estimate estimate = estimator.estimate(one, training);
    if (estimate.verdict == Verdict::overflows || estimate.time.total() >= to_beat_s) continue;
    to_beat_s = estimate.time.total();
    best = {one, std::move(cells), std::move(estimate)};
  }
  return best;
}

std::optional<ParallelConfig> on_fewest_gpus(Estimator& estimator, ConfigSpace space, Work& work) {
  // Of the open choices, these never need more memory than the others.
  Constraints& constraints = space.constraints;
  if (constraints.micro_batch.is_null()) constraints.micro_batch = 1;
  if (constraints.vpp.is_null()) constraints.vpp = 1;
  if (constraints.recompute.is_null()) constraints.recompute = "full";
  const Training& training = space.training;
  const Gpu& gpu = training.gpu;
  std::optional<ParallelConfig> found;
  Estimate estimate;
  const std::int64_t most = gpu.network_bytes_per_s > 0 ? max_advised_gpus : gpu.per_node;
  for (std::int64_t gpus = 1; gpus <= most && !found; gpus += gpus < gpu.per_node ? 1 : gpu.per_node) {
    work.advance(0);
    space.for_each(estimator, gpus, [&](const ParallelConfig& layout) {
      estimate_quickly(estimator.usual_case(layout, training), training, estimate);
      if (estimate.verdict != Verdict::overflows) found = layout;
      return !found;
    });
  }
  return found;
}

}  // namespace shardwright::cost
