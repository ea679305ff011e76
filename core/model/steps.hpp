// What a family says that a block, a layer or the whole model computes.
#pragma once

#include <memory>
#include <shardwright/model.hpp>
#include <string>
#include <vector>

#include "model/expression.hpp"

namespace shardwright {

struct FamilyFacts;

/// A name in a step is an input, an earlier result, the role of a parameter, or else a constant.
struct FamilySteps {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  /// All the blocks of one description share them.
  std::shared_ptr<const std::vector<Step>> steps;
  /// Of the inputs.
  std::string where;
  /// A shipped file wrote the steps, and so they mean the shipped ops.
  bool is_shipped = false;
  /// Only the whole model's steps have these.
  std::shared_ptr<const FamilyFacts> facts{};
};

/// A layer keeps the constants of its steps under this attribute. A block has no other attributes.
inline constexpr const char* step_constants_key = "steps";

inline const Data& constants_of(const Module& module) {
  return module.kind.empty() ? module.attributes : module.attributes[step_constants_key];
}

/// Such a name means one value in all the model's steps.
inline bool is_model_wide(std::string_view name) { return name.starts_with("model."); }

/// "x" for "x.shape". Any other name stays as it is.
inline std::string_view without_shape(std::string_view name) {
  constexpr std::string_view ending = ".shape";
  return name.ends_with(ending) ? name.substr(0, name.size() - ending.size()) : name;
}

/// Throws if nothing says how to run the whole model.
void require_steps(const Model& model);

}  // namespace shardwright
