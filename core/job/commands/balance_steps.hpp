// The parts of `balance`.
#pragma once

#include <optional>

#include "job/command.hpp"
#include "pipeline/files/layer_file.hpp"
#include "pipeline/solver.hpp"

namespace shardwright {

/// A plan to show beside ours.
struct Rival {
  std::string name;
  pipeline::ScoredPlan scored;
};

struct BalanceInput {
  /// The layer file's name for the model; may be empty.
  std::string name;
  pipeline::Problem problem;
  pipeline::TaskGraph graph;
  /// The user's own.
  std::vector<Rival> given;
};

/// Flags and the job file win over the layer file's `run`, which wins over what a plan to score says.
BalanceInput read_balance_input(const Context& context);

Result balance_report(const BalanceInput& input, const pipeline::Solution& solution);
Result calibrate(const Context& context);

pipeline::Warn notes_of(const Context& context);
/// Throws if a file may not be written at `path`, a setting. Null passes.
void guard_file(const Context& context, const Data& path);
/// The file appears whole or not at all.
void write_file(const Context& context, const Data& path, std::string_view text);

}  // namespace shardwright
