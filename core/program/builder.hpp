// Appends instructions to a program, propagating specs and inserting a move wherever a rule asks for another.
#pragma once

#include <map>
#include <shardwright/graph.hpp>
#include <shardwright/registry.hpp>

#include "program/program.hpp"

namespace shardwright {

class Builder {
 public:
  /// Between modules, activations rest with dim 0 cut over `batch_axes` and dim 1 over `sequence_axes`.
  Builder(const Registry& registry, Program& program, std::vector<std::string> batch_axes,
          std::vector<std::string> sequence_axes);

  /// The module and the pipeline stage that the next instructions belong to.
  std::string path;
  std::int64_t stage = 0;

  const ValueType& type(Value value) const { return program_.values.at(value.id); }

  Value input(const std::string& name, const Shape& shape, DType dtype);
  Value constant(double number);
  /// If it has fewer than `dims` dims, some of size 1 are put after its first.
  Value parameter(const std::shared_ptr<const Parameter>& parameter, std::size_t dims = 0, Members members = {});
  std::vector<Value> op(const std::string& name, std::vector<Value> inputs, const Data& attributes);
  Value remember(const std::string& effect, Value value, std::int64_t capacity);
  void probe(Value value, std::int64_t terms);

  /// Reduces a partial value, and cuts batch and sequence as they rest. An axis that cuts another dim stays there,
  /// unless `strictly`.
  Value settle(Value value, bool strictly);

 private:
  Value emit(Instruction instruction, ValueType type);
  Value moved(Value value, const Spec& spec);
  Value on_this_stage(Value value);
  Spec resting(const ValueType& type, bool strictly) const;
  Inference infer(const Op& op, const std::vector<Value>& inputs, const Data& attributes) const;

  const Registry& registry_;
  Program& program_;
  std::array<std::vector<std::string>, 2> resting_axes_;
  std::vector<bool> is_weight_;
  /// So that Q, K and V share one gather.
  std::map<std::tuple<std::size_t, std::int64_t, Spec>, Value> moves_;
  /// Inputs are not sent from stage to stage: each takes its own copy.
  std::map<std::size_t, std::string> input_names_;
};

}  // namespace shardwright
