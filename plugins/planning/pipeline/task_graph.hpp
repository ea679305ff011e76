// A schedule's orders, checked and joined into one graph that can be timed quickly for any costs.
#pragma once

#include <cstdint>
#include <shardwright/schedule.hpp>
#include <span>
#include <string>
#include <vector>

namespace shardwright::pipeline {

inline constexpr std::int64_t max_stages = 256;
inline constexpr std::int64_t max_chunks = 32;
/// stages × chunks × micro-batches
inline constexpr std::int64_t max_forwards = 1 << 20;
/// Throws for a shape past the limits.
void require_within_limits(const PipelineShape& shape);

/// How long each pass of each cell takes.
class Durations {
 public:
  static constexpr std::size_t passes = 4;
  /// Slot 0 is for waiting, which takes no time of its own.
  static constexpr std::size_t slot(std::size_t cell, Pass pass) {
    return 1 + cell * passes + static_cast<std::size_t>(pass);
  }

  explicit Durations(std::size_t cells) : slots_(1 + cells * passes) {}

  /// The weights' gradient is one product of the forward's size; the rest of the backward is the input's.
  void set(std::size_t cell, double forward, double backward) {
    const double weights = forward < backward ? forward : backward;
    slots_[slot(cell, Pass::forward)] = forward;
    slots_[slot(cell, Pass::backward)] = backward;
    slots_[slot(cell, Pass::input_gradient)] = backward - weights;
    slots_[slot(cell, Pass::weight_gradient)] = weights;
  }

  double operator[](std::size_t slot) const { return slots_[slot]; }
  std::size_t size() const { return slots_.size(); }

 private:
  std::vector<double> slots_;
};

/// How a task changes the number of micro-batches whose activations its cell holds.
constexpr int change_in_flight(Pass pass) { return pass == Pass::forward ? 1 : pass == Pass::input_gradient ? 0 : -1; }

/// The name of the schedule to take where none is chosen.
inline const char* usual_schedule(const PipelineShape& shape) { return shape.chunks == 1 ? "1f1b" : "interleaved"; }

class TaskGraph {
 public:
  struct Stage {
    /// Its cell for each chunk.
    std::vector<std::size_t> cells;
    std::vector<Task> tasks;
    /// For each task, its index among the finish times.
    std::vector<std::uint32_t> nodes;
    /// The micro-batches in flight in each chunk, at each moment when memory could peak. Times do not affect them.
    std::vector<std::vector<double>> peaks;
  };

  /// Throws for a shape past the limits, and for orders that are incomplete or deadlock. `name` is for those errors.
  TaskGraph(const Schedule& schedule, std::string name, const PipelineShape& shape);

  const std::string& name() const { return name_; }
  const PipelineShape& shape() const { return shape_; }
  const std::vector<Stage>& stages() const { return stages_; }
  std::size_t cells() const { return stage_of_.size(); }
  std::size_t stage_of(std::size_t cell) const { return stage_of_[cell]; }
  std::size_t chunk_of(std::size_t cell) const { return chunk_of_[cell]; }
  bool splits_backward() const { return splits_backward_; }
  std::size_t size() const { return nodes_.size(); }

  /// Fills in each node's finish time, and returns the step time.
  double time(const Durations& durations, std::vector<double>& finish) const;
  /// Counts how often each slot lies on a longest path through those finish times.
  void count_critical_path(const std::vector<double>& finish, std::span<double> counts) const;

 private:
  /// It starts when both earlier nodes are done. Node 0 is the start of the step.
  struct Node {
    std::uint32_t previous;
    std::uint32_t input;
    std::uint32_t slot;
  };

  void place_cells();
  void require_complete() const;
  void link();
  void find_peaks(Stage& stage) const;
  std::uint32_t last_to_finish(const std::vector<double>& finish) const;
  [[noreturn]] void refuse_order(const std::string& cause) const;

  std::string name_;
  PipelineShape shape_;
  std::vector<Stage> stages_;
  std::vector<std::size_t> stage_of_;
  std::vector<std::size_t> chunk_of_;
  std::vector<Node> nodes_;
  bool splits_backward_ = false;
};

}  // namespace shardwright::pipeline
