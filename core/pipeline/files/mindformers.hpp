// MindFormers' `offset`, `recompute`, `select_recompute` and `select_comm_recompute`, both ways.
// Each count applies to the first layers of a cell, and cell k is chunk k / pp of stage k % pp.
#pragma once

#include <shardwright/data.hpp>

#include "pipeline/files/plan_file.hpp"

namespace shardwright::pipeline::mindformers {

/// The four keys, for cells with these counts. A cell of both `select` and `comm` layers does not read back the same.
Data keys_for(const std::vector<KindCounts>& cells, std::int64_t stages);
/// One of those keys with its rows, as a line of YAML.
std::string yaml_line(const Data& keys, std::string_view key);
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
