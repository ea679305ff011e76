// Reading MindFormers' `offset`, `recompute`, `select_recompute` and `select_comm_recompute`.
// Each count applies to the first layers of a cell, and cell k is chunk k / pp of stage k % pp.
#pragma once

#include <shardwright/data.hpp>

#include "pipeline/files/plan_file.hpp"

namespace shardwright::pipeline::mindformers {

/// Each cell's counts. Whether they add up to `layers` is not checked.
std::vector<KindCounts> counts_from(const Data& keys, std::int64_t layers, std::int64_t stages, std::int64_t chunks);
/// Throws if the keys lose or invent layers.
StagePlan plan_from_keys(const Data& keys, const Problem& problem, const PipelineShape& shape);

/// A plan found in a user's file.
struct Entry {
  /// Empty unless the file names its plans.
  std::string name;
  Data keys;
  /// What the file says of `stages`, `interleave`, `micro_batches` and `layers`, if anything.
  Data run;
};

/// The file may hold the keys alone, a whole training config, or a table of named plans.
std::vector<Entry> entries_in(const Data& file);

}  // namespace shardwright::pipeline::mindformers
