// What a family says that a block, or the whole model, computes.
#pragma once

#include <memory>
#include <shardwright/model.hpp>
#include <string>
#include <vector>

#include "model/expression.hpp"

namespace shardwright {

/// A name in a step is an input, an earlier result, the role of a parameter, or else one of the module's attributes.
/// A call runs the child of that role, or else the op of that name.
struct FamilySteps {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  /// All the blocks of one description share them.
  std::shared_ptr<const std::vector<Step>> steps;
  /// Of the inputs.
  std::string where;
  /// A shipped file wrote the steps, and so they mean the shipped ops.
  bool is_shipped = false;
};

/// Throws if nothing says how to run the whole model.
void require_steps(const Model& model);

}  // namespace shardwright
