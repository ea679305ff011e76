// The backward pass of a program: how each gradient lies, and what must travel so that all are complete.
#pragma once

#include <optional>
#include <shardwright/program.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct Gradients {
  /// A collective on the gradient of a value.
  struct Step {
    std::size_t value = 0;
    /// Of the module that it belongs to.
    std::string path{};
    Collective collective = Collective::slice;
    std::vector<std::string> axes{};
    Spec from{};
    Spec to{};

    bool operator==(const Step&) const = default;
  };

  /// A weight of which several ranks hold the same elements, and each computes only a share of their gradient.
  struct Sum {
    std::string weight;
    std::vector<std::string> axes{};

    bool operator==(const Sum&) const = default;
  };

  /// For each of the program's values, how its gradient lies as it reaches what made the value. Nothing if it has none.
  std::vector<std::optional<Spec>> specs{};
  /// In running order.
  std::vector<Step> collectives{};
  std::vector<Sum> sums{};

  bool operator==(const Gradients&) const = default;
};

/// Carries the ops' gradient rules backward from the program's outputs.
SHARDWRIGHT_API Gradients gradients_of(const Registry& registry, const Program& program);

SHARDWRIGHT_API Data to_data(const Gradients& gradients);

}  // namespace shardwright
