// The backward pass of a program: how each gradient lies, and what must travel so that all are complete.
#pragma once

#include <optional>
#include <shardwright/program.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// Ranks that hold the same element of a cut value, as with repeated KV heads, each have a share of its gradient.
struct Gradients {
  /// The op or the slice that first leaves each rank with only a share of its operand's gradient.
  struct Cause {
    std::size_t instruction = 0;
    std::size_t operand = 0;

    bool operator==(const Cause&) const = default;
  };

  /// A collective on the gradient of a value.
  struct Step {
    std::size_t value = 0;
    /// The collective that it reverses; or with a `cause`, the layer's first instruction to read the value.
    std::size_t instruction = 0;
    /// Of the module that it belongs to.
    std::string path{};
    Collective collective = Collective::slice;
    std::vector<std::string> axes{};
    Spec from{};
    Spec to{};
    /// Only if it completes a gradient that leaves a layer.
    std::optional<Cause> cause{};

    bool operator==(const Step&) const = default;
  };

  /// A weight of which several ranks hold the same elements, and each computes only a share of their gradient.
  struct Sum {
    enum class Kind : std::uint8_t {
      /// It is whole on each rank, and serves values that are cut.
      replicated,
      /// It is cut, and some of its units are on several ranks.
      repeated,
      /// Several pipeline stages use it.
      tied,
      /// The ranks have different tokens.
      data_parallel,
    };

    std::string weight;
    Kind kind = Kind::replicated;
    std::vector<std::string> axes{};
    /// The groups that sum, each by its ranks' places along `axes`. Empty if all ranks along them do.
    std::vector<std::vector<std::int64_t>> holders{};
    /// How many a rank sums, at most.
    std::int64_t elements = 0;
    /// The first instruction that loads it.
    std::size_t load = 0;
    /// Only if it is `replicated`.
    std::optional<Cause> cause{};

    bool operator==(const Sum&) const = default;
  };

  /// For each of the program's values, how its gradient lies as it reaches what made the value. Nothing if it has none.
  std::vector<std::optional<Spec>> specs{};
  /// In running order, without the slices.
  std::vector<Step> collectives{};
  /// In the order in which the weights are loaded. One weight may need several kinds.
  std::vector<Sum> sums{};
  /// Into how many parts the batch is cut. If each part's loss is its own mean, this divides every weight's gradient:
  /// an expert's too, though fewer ranks sum it.
  std::int64_t replicas = 1;

  bool operator==(const Gradients&) const = default;
};

SHARDWRIGHT_API std::string_view name_of(Gradients::Sum::Kind kind);

struct GradientOptions {
  /// The program's inputs of floats get gradients too, as those of a module within a model do.
  bool of_inputs = false;
};

/// Carries gradients backward from the program's outputs. A gradient that is partial stays so within a layer, and is
/// completed once where it leaves. `model` is the one that was traced, and says what the layers are.
SHARDWRIGHT_API Gradients gradients_of(const Registry& registry, const Model& model, const Program& program,
                                       const GradientOptions& options = {});

SHARDWRIGHT_API Reason reason_for(const Program& program, const Gradients::Cause& cause);

SHARDWRIGHT_API Data to_data(const Gradients& gradients);

}  // namespace shardwright
