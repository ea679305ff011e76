#include "pipeline/lower_bound.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "pipeline/search/draft.hpp"
#include "pipeline/simulator.hpp"

namespace shardwright::pipeline {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();
// Past these, the bound would take longer than the search.
constexpr double max_shares = max_layers + 1;
constexpr std::size_t max_bodies = 8;

/// How many layers of each body.
using Share = std::vector<int>;

double least_backward(const Body& body) {
  double least = never;
  for (const auto& entry : body.recompute.costs) least = std::min(least, entry.second.backward_time);
  return least;
}

/// One body that is nowhere costlier than either.
Body blend(Body a, const Body& b) {
  a.layers += b.layers;
  a.forward_time = std::min(a.forward_time, b.forward_time);
  a.parameter_mb = std::min(a.parameter_mb, b.parameter_mb);
  for (const auto& [kind, cost] : b.recompute.costs) {
    RecomputeCost& own = a.recompute.costs.emplace(kind, cost).first->second;
    own = {std::min(own.activation_mb, cost.activation_mb), std::min(own.backward_time, cost.backward_time)};
  }
  return a;
}

/// Blends the neighbours that lose least by it, for as long as the bodies are `too_many`.
template <class Predicate>
std::vector<Body> blended_while(std::vector<Body> bodies, Predicate too_many) {
  const auto loss = [&](std::size_t b) {
    const double step = bodies[b + 1].forward_time - bodies[b].forward_time;
    return std::abs(step) * static_cast<double>(bodies[step > 0 ? b + 1 : b].layers);
  };
  while (too_many(bodies)) {
    std::size_t best = 0;
    for (std::size_t b = 1; b + 1 < bodies.size(); ++b) best = loss(b) < loss(best) ? b : best;
    bodies[best] = blend(bodies[best], bodies[best + 1]);
    bodies.erase(bodies.begin() + static_cast<std::ptrdiff_t>(best) + 1);
  }
  return bodies;
}

/// The least time that some cells of one stage are busy with a share of the layers. A layer may be recomputed in
/// part, which makes the choice of kinds a linear program.
class BusyTime {
 public:
  BusyTime(const Problem& problem, const TaskGraph& graph, const std::vector<Body>& bodies)
      : problem_(problem), graph_(graph), bodies_(bodies) {
    for (const Body& body : bodies) {
      for (const auto& [kind, a] : body.recompute.costs) {
        least_activation_mb_ = std::min(least_activation_mb_, a.activation_mb);
        for (const auto& [other, b] : body.recompute.costs) {
          if (a.activation_mb > b.activation_mb && a.backward_time < b.backward_time)
            prices_.push_back((b.backward_time - a.backward_time) / (a.activation_mb - b.activation_mb));
        }
      }
    }
  }

  /// `never` if the share cannot fit.
  double operator()(std::span<const std::size_t> cells, const Share& share) const {
    double room_mb = problem_.limit_mb + memory_slack_mb - fixed_memory_mb(problem_, graph_, graph_.stage_of(cells[0]));
    double time = 0;
    int spare_layers = 0;
    for (std::size_t b = 0; b < bodies_.size(); ++b) {
      room_mb -= share[b] * bodies_[b].parameter_mb;
      time += share[b] * bodies_[b].forward_time;
      spare_layers += share[b];
    }
    for (const std::size_t k : cells) {
      spare_layers -= fewest_layers(k, graph_.cells());
      if (k == 0) time += problem_.head.forward_time + problem_.head.backward_time;
      if (k + 1 == graph_.cells()) time += problem_.tail.forward_time + problem_.tail.backward_time;
    }
    if (room_mb < 0 || spare_layers < 0) return never;
    const double kept_mb = activation_room_mb(cells, room_mb);
    if (priced(share, 0, 1) > kept_mb) return never;
    double backward = priced(share, 1, 0);
    for (const double price : prices_) backward = std::max(backward, priced(share, 1, price) - price * kept_mb);
    return static_cast<double>(graph_.shape().micro_batches) * (time + backward);
  }

 private:
  /// The most activations, for one micro-batch, that the cells can keep together.
  double activation_room_mb(std::span<const std::size_t> cells, double room_mb) const {
    double most = never;
    for (const std::vector<double>& live : graph_.stages()[graph_.stage_of(cells[0])].peaks) {
      double fewest_live = never;
      for (const std::size_t k : cells) fewest_live = std::min(fewest_live, live[graph_.chunk_of(k)]);
      double left = room_mb;
      for (const std::size_t k : cells)
        left -= (live[graph_.chunk_of(k)] - fewest_live) * fewest_layers(k, graph_.cells()) * least_activation_mb_;
      if (fewest_live > 0) most = std::min(most, left / fewest_live);
    }
    return most;
  }

  /// The least that the layers cost, at these weights for backward time and for each MB kept.
  double priced(const Share& share, double time_weight, double price) const {
    double sum = 0;
    for (std::size_t b = 0; b < bodies_.size(); ++b) {
      if (share[b] == 0) continue;
      double least = never;
      for (const auto& [kind, cost] : bodies_[b].recompute.costs)
        least = std::min(least, time_weight * cost.backward_time + price * cost.activation_mb);
      sum += share[b] * least;
    }
    return sum;
  }

  const Problem& problem_;
  const TaskGraph& graph_;
  const std::vector<Body>& bodies_;
  /// The rates at which some body trades time for memory.
  std::vector<double> prices_;
  double least_activation_mb_ = never;
};

/// For each number of layers, the least time that the cell after them spends waiting for those and the head.
std::vector<double> waits_behind_layers(const Problem& problem, const TaskGraph& graph) {
  const double way_back = graph.splits_backward() ? 0 : 1;
  std::vector<double> waits{problem.head.forward_time + way_back * problem.head.backward_time};
  for (const Body& body : problem.bodies) {
    for (int i = 0; i < body.layers; ++i)
      waits.push_back(waits.back() + body.forward_time + way_back * least_backward(body));
  }
  return waits;
}

/// Keeps the order of the layers, but lets each cell have its stage to itself.
double bound_by_cells(const Problem& problem, const TaskGraph& graph, double reached) {
  Problem coarse = problem;
  coarse.bodies = blended_while(problem.bodies, [](const auto& bodies) { return bodies.size() > max_bodies; });
  const BusyTime busy(problem, graph, coarse.bodies);
  const std::vector<std::size_t> owners = coarse.body_of_each_layer();
  const std::vector<double> waits = waits_behind_layers(problem, graph);
  // For each number of layers that the cells so far may hold, the least time of the slowest of them.
  std::vector<double> slowest(waits.size(), never);
  slowest.front() = 0;
  for (std::size_t k = 0; k < graph.cells(); ++k) {
    std::vector<double> next(waits.size(), never);
    for (std::size_t first = 0; first < waits.size(); ++first) {
      Share share(coarse.bodies.size());
      for (std::size_t end = first; end < waits.size() && slowest[first] < never; ++end) {
        if (end > first) ++share[owners[end - 1]];
        const double time = (k == 0 ? 0 : waits[first]) + busy({&k, 1}, share);
        if (time <= reached) next[end] = std::min(next[end], std::max(slowest[first], time));
        if (time > reached && end > first) break;
      }
    }
    slowest = std::move(next);
  }
  return slowest.back();
}

/// A share's index has its counts as digits, so adding shares adds their indexes.
std::vector<Share> all_shares(const std::vector<Body>& bodies) {
  std::vector<Share> shares(1);
  for (const Body& body : bodies) {
    std::vector<Share> longer;
    for (int count = 0; count <= body.layers; ++count) {
      for (const Share& share : shares) longer.emplace_back(share).push_back(count);
    }
    shares = std::move(longer);
  }
  return shares;
}

/// Counts all of a stage's cells together, but lets it hold any of the layers.
double bound_by_stages(const Problem& problem, const TaskGraph& graph, double reached) {
  const std::vector<Body> bodies = blended_while(problem.bodies, [](const std::vector<Body>& all) {
    double shares = 1;
    for (const Body& body : all) shares *= static_cast<double>(body.layers + 1);
    return shares > max_shares || all.size() > max_bodies;
  });
  const BusyTime busy(problem, graph, bodies);
  const std::vector<Share> shares = all_shares(bodies);
  const std::vector<double> waits = waits_behind_layers(problem, graph);
  const auto are_enough = [&](const Share& a, const Share& b) {
    for (std::size_t i = 0; i < bodies.size(); ++i) {
      if (a[i] + b[i] > bodies[i].layers) return false;
    }
    return true;
  };
  std::vector<double> slowest(shares.size(), never);
  slowest.front() = 0;
  for (const TaskGraph::Stage& stage : graph.stages()) {
    const double wait = stage.cells.front() == 0 ? 0 : waits[stage.cells.front() - 1];
    std::vector<double> next(shares.size(), never);
    for (std::size_t own = 0; own < shares.size(); ++own) {
      const double time = wait + busy(stage.cells, shares[own]);
      for (std::size_t before = 0; before + own < shares.size() && time <= reached; ++before) {
        if (slowest[before] < never && are_enough(shares[before], shares[own]))
          next[before + own] = std::min(next[before + own], std::max(slowest[before], time));
      }
    }
    slowest = std::move(next);
  }
  return slowest.back();
}

/// Blending unlike bodies can lose more than dealing whole layers gains, so the plain mean counts too.
double bound_by_mean(const Problem& problem, const PipelineShape& shape) {
  double work = 0;
  for (const EndLayer& end : {problem.head, problem.tail}) work += end.forward_time + end.backward_time;
  for (const Body& body : problem.bodies)
    work += static_cast<double>(body.layers) * (body.forward_time + least_backward(body));
  return work * static_cast<double>(shape.micro_batches) / static_cast<double>(shape.stages);
}

}  // namespace

double lower_bound(const Problem& problem, const TaskGraph& graph, double reached) {
  const double with_rounding = reached * (1 + 1e-9);
  return std::max({bound_by_mean(problem, graph.shape()), bound_by_cells(problem, graph, with_rounding),
                   bound_by_stages(problem, graph, with_rounding)});
}

}  // namespace shardwright::pipeline
