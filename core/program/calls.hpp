// A program together with the modules that it runs, for a framework that runs modules of its own.
#pragma once

#include <optional>
#include <shardwright/program.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// One run of a module.
struct Call {
  std::string path;
  /// Its caller's number.
  std::optional<std::size_t> parent{};
  std::vector<std::size_t> inputs{};
  /// As it makes them, before they come to rest.
  std::vector<std::size_t> outputs{};
  /// Its instructions. Those from `resting` on lay its outputs out as they lie between modules.
  std::size_t begin = 0;
  std::size_t resting = 0;
  std::size_t end = 0;
};

/// As trace(), but no layer hands cut features to the model's own steps, of which a framework's may differ. `calls`
/// gets each module's run, callers first.
Program trace_calls(const Registry& registry, const Model& model, const Plan& plan, const TraceOptions& options,
                    std::vector<Call>& calls);

}  // namespace shardwright
