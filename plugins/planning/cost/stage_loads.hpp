// Which segments each pipeline stage holds, and how many micro-batches of each it has in flight.
#pragma once

#include <map>
#include <shardwright/registry.hpp>

#include "pipeline/problem.hpp"
#include "pipeline/task_graph.hpp"

namespace shardwright::cost {

/// For each cell in running order, how each of its blocks is recomputed.
using Cells = std::vector<pipeline::CellKinds>;
std::vector<std::int64_t> sizes_of(const Cells& cells);

/// The usual schedule for each shape: 1F1B, interleaved if there are several chunks.
class Schedules {
 public:
  explicit Schedules(const Registry& registry) : registry_(registry) {}

  const pipeline::TaskGraph& graph(const PipelineShape& shape);

 private:
  const Registry& registry_;
  std::map<std::array<std::int64_t, 3>, pipeline::TaskGraph> graphs_;
};

/// A long step only repeats its middle, a round of micro-batches at a time. This leaves at most `rounds` of them.
PipelineShape shortened(PipelineShape shape, std::int64_t rounds);

struct StageLoads {
  struct Piece {
    std::size_t segment;
    Recompute recompute;

    bool operator==(const Piece&) const = default;
  };
  /// One for each piece.
  using Counts = std::vector<double>;

  struct Stage {
    Counts held;
    /// What is in flight at each moment when memory could peak.
    std::vector<Counts> peaks;
  };

  /// `blocks` has each block's segment. The segments before and after the blocks are 0 and `last_segment`.
  StageLoads(const Cells& kinds, const std::vector<std::size_t>& blocks, std::size_t last_segment,
             const pipeline::TaskGraph& graph);

  /// The first is what comes before the blocks, and the second what comes after them.
  std::vector<Piece> pieces;
  std::vector<Counts> cells;
  std::vector<Stage> stages;
};

}  // namespace shardwright::cost
