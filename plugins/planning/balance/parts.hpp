// The parts of `balance`.
#pragma once

#include "commands.hpp"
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
  /// Of the estimate that the layers came from; null for a layer file.
  Data accuracy;
};

/// What a layer file holds, or what is estimated in its place.
struct Layers {
  std::string name;
  pipeline::Problem problem;
  Data run;
  Data accuracy;
};
/// For the job's model on its GPU.
Layers estimate_layers(const Session& session);

/// Flags and the job file win over the layer file's `run`, which wins over what a plan to score says.
BalanceInput read_balance_input(const Session& session);

Result balance_report(const BalanceInput& input, const pipeline::Solution& solution);
/// `text` is what the terminal shows.
std::string balance_page(const BalanceInput& input, const pipeline::ScoredPlan& best, const std::string& text);
Result calibrate(const Session& session);

pipeline::Warn notes_of(const Session& session);

}  // namespace shardwright
