// Appends instructions to a program, propagating specs and inserting collectives wherever a rule asks for another.
#pragma once

#include <array>
#include <map>
#include <shardwright/graph.hpp>
#include <shardwright/program.hpp>
#include <shardwright/registry.hpp>
#include <tuple>

#include "program/lowering.hpp"

namespace shardwright {

class Builder {
 public:
  /// Between modules, activations rest with dim 0 cut over `batch_axes` and dim 1 over `sequence_axes`. Caches have
  /// room for `capacity` tokens; with 0, no state is kept.
  Builder(const Registry& registry, Program& program, std::vector<std::string> batch_axes,
          std::vector<std::string> sequence_axes, std::int64_t capacity);

  /// The module and the pipeline stage that the next instructions belong to.
  std::string path;
  std::int64_t stage = 0;
  /// An input that is wanted in another layout is read again in that, and not sent.
  bool rereads_inputs = true;

  const ValueType& type(Value value) const { return program_.values.at(value.id); }
  std::size_t instruction_count() const { return program_.instructions.size(); }

  Value input(const std::string& name, const Shape& shape, DType dtype);
  /// One number fills the shape.
  Value constant(const std::vector<double>& numbers, const Shape& shape = {});
  /// If it has fewer than `dims` dims, some of size 1 are put after its first.
  Value weight(const std::string& name, Program::Weight weight, std::size_t dims = 0);
  std::vector<Value> op(const std::string& name, std::vector<Value> inputs, const Data& attributes);
  void probe(Value value, std::int64_t terms);

  /// `shape` is that for one sequence of `input`'s batch. A dim takes the first of its `cuts` whose axes are free, and
  /// the first op that reads the state has the last word.
  Value state(const std::string& name, Value input, const Shape& shape,
              const std::vector<std::vector<std::vector<Cut>>>& cuts);
  void update(const std::string& name, Value value);
  Value remember(const std::string& name, Value value);

  /// Reduces a partial value, and cuts batch and sequence as they rest. An axis that cuts another dim stays there,
  /// unless `strictly`.
  Value to_rest(Value value, bool strictly);
  Value to_rest_with_whole_features(Value value);

 private:
  Value emit(Instruction instruction, ValueType type);
  Value resharded(Value value, const Spec& spec, bool is_between_modules = false);
  Value on_this_stage(Value value);
  Spec resting(const ValueType& type, bool strictly) const;
  Inference infer(const Op& op, const std::vector<Value>& inputs, const Data& attributes) const;

  const Registry& registry_;
  Program& program_;
  std::array<std::vector<std::string>, 2> resting_axes_;
  std::int64_t capacity_;
  std::vector<bool> is_weight_;
  /// By value, stage and spec, so that Q, K and V share one gather.
  std::map<std::tuple<std::size_t, std::int64_t, Spec>, Value> resharded_;
  /// Every block needs the same few.
  std::map<std::tuple<Shape, Spec, Spec>, std::vector<Reshard>, std::less<>> lowered_;
  /// Inputs are not sent from stage to stage: each takes its own copy.
  std::map<std::size_t, std::string> input_names_;
  /// The states that have been read and not yet updated.
  std::map<std::string, Value> states_read_;
  /// Those of them that may still lie in any way.
  std::map<std::size_t, std::string> unplaced_states_;
};

}  // namespace shardwright
