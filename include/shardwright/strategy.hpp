// A strategy chooses each module's pattern and mode. A job selects one with `--strategy NAME` or `[strategy]`.
#pragma once

#include <shardwright/extension.hpp>
#include <shardwright/planner.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

class SHARDWRIGHT_API Strategy : public Extension {
 public:
  static constexpr std::string_view category = "strategy";

  ~Strategy() override;

  /// The keys that `[strategy]` may have beside `name`. Any other is an error.
  virtual std::vector<std::string> options() const;

  /// The options are in `choices.strategy_options`, and a kind's modes in `registry.patterns(kind)`. What the job's
  /// patterns and rules pin wins over the result. To weigh a candidate, give its modes to plan(), and that to trace().
  virtual Modes choose(const Registry& registry, const Model& model, const Mesh& mesh,
                       const Choices& choices) const = 0;
};

}  // namespace shardwright
