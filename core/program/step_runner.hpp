// Runs the steps that a family gave a block or a layer.
#pragma once

#include <map>
#include <shardwright/graph.hpp>
#include <shardwright/module.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// The module whose steps are run, as they see it.
class StepScope : public Graph {
 public:
  /// Runs the child, the cache, the layer's function or else the op of that name.
  virtual std::vector<Value> run(const std::string& name, const std::vector<Value>& inputs, const Data& keywords) = 0;

 protected:
  ~StepScope() = default;
};

/// A name holds one value, or a list of them that `append` has made.
using NamedValues = std::map<std::string, std::vector<Value>>;

/// `model_wide` has the values that any step of the model may set and read.
std::vector<Value> run_steps(const Module& module, StepScope& scope, NamedValues& model_wide);

}  // namespace shardwright
