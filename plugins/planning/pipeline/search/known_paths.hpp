// Paths through the task graph that were critical lately. No step is shorter than any path, and a path's length is
// a weighted sum of the cells' times, so most bad edits can be turned down without a simulation.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "pipeline/task_graph.hpp"

namespace shardwright::pipeline {

class KnownPaths {
 public:
  explicit KnownPaths(std::size_t slots) : slots_(slots) {}

  /// Starts weighing an edit to the kept durations.
  void begin_trial() { changes_.clear(); }
  void lengthen(std::size_t slot, double by) {
    if (by != 0) changes_.emplace_back(slot, by);
  }

  /// A time that the edited step takes at least. It stops looking at the first path longer than `acceptable`.
  double longest(double acceptable) {
    double longest = 0;
    for (auto path = paths_.begin(); path != paths_.end(); ++path) {
      const double* counts = &counts_[path->offset];
      double length = path->length;
      for (const auto& [slot, by] : changes_) length += by * counts[slot];
      terms_ += std::ssize(changes_);
      if (length > acceptable) {
        std::rotate(paths_.begin(), path, path + 1);
        return length;
      }
      path->trial_length = length;
      longest = std::max(longest, length);
    }
    return longest;
  }

  /// Only after longest() found the edit acceptable.
  void keep_trial() {
    for (Path& path : paths_) path.length = path.trial_length;
  }

  /// Adds the critical path behind these finish times, in place of the one that has gone unused the longest.
  void learn(const TaskGraph& graph, const std::vector<double>& finish, const Durations& kept) {
    if (paths_.size() < capacity) {
      paths_.push_back({counts_.size()});
      counts_.resize(counts_.size() + slots_);
    }
    std::rotate(paths_.begin(), paths_.end() - 1, paths_.end());
    Path& path = paths_.front();
    const std::span counts(&counts_[path.offset], slots_);
    graph.count_critical_path(finish, counts);
    path.length = 0;
    for (std::size_t slot = 0; slot < slots_; ++slot) path.length += counts[slot] * kept[slot];
    terms_ += static_cast<std::int64_t>(2 * slots_ + 8 * graph.size() / graph.stages().size());
  }

  /// The terms summed so far: a measure of the time spent here.
  std::int64_t terms() const { return terms_; }

 private:
  static constexpr std::size_t capacity = 64;

  struct Path {
    /// Where in `counts_` it says how often it passes each slot.
    std::size_t offset;
    double length = 0;
    double trial_length = 0;
  };

  std::size_t slots_;
  /// The one that last turned an edit down comes first.
  std::vector<Path> paths_;
  std::vector<double> counts_;
  std::vector<std::pair<std::size_t, double>> changes_;
  std::int64_t terms_ = 0;
};

}  // namespace shardwright::pipeline
