// From a planned module tree to a program: runs each layer's forward pass, and each family block's steps, on a Builder.
#pragma once

#include <shardwright/registry.hpp>

#include "plan/planner.hpp"
#include "program/program.hpp"

namespace shardwright {

struct ProgramInput {
  std::string name;
  Shape shape;
  DType dtype = DType::i64;
};

struct TraceOptions {
  /// The module to run. Empty for the whole model.
  std::string path{};
  std::vector<ProgramInput> inputs{};
  /// Between blocks, cut the sequence over tp.
  bool sequence_parallel = false;
  /// Marks each module's output, for comparing two programs.
  bool probes = false;
  /// How many tokens effects have room for. With 0, nothing is kept.
  std::int64_t capacity = 0;
  /// How an earlier program left the effects.
  std::map<std::string, Spec> effects{};
};

/// The names of the whole model's inputs. Throws if nothing says how to run it.
std::vector<std::string> input_names(const PlannedModel& model);

Program trace(const PlannedModel& model, const Registry& registry, const TraceOptions& options);

}  // namespace shardwright
