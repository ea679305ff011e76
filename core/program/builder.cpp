#include "program/builder.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>

#include "base/text.hpp"
#include "program/engine.hpp"
#include "registry/blame.hpp"
#include "sharding/axes.hpp"
#include "transfer/convert.hpp"

namespace shardwright {
namespace {

using Kind = Instruction::Kind;

}  // namespace

Builder::Builder(const Registry& registry, Program& program, std::vector<std::string> batch_axes,
                 std::vector<std::string> sequence_axes)
    : registry_(registry), program_(program), resting_axes_{std::move(batch_axes), std::move(sequence_axes)} {
  for (auto& axes : resting_axes_)
    std::erase_if(axes, [&](const std::string& axis) { return program.mesh.size(axis) == 1; });
}

Value Builder::emit(Instruction instruction, ValueType type) {
  type.stage = stage;
  instruction.path = path;
  instruction.outputs = {program_.values.size()};
  program_.values.push_back(std::move(type));
  program_.instructions.push_back(std::move(instruction));
  is_weight_.resize(program_.values.size());
  return {program_.values.size() - 1};
}

Value Builder::input(const std::string& name, const Shape& shape, DType dtype) {
  ValueType whole{shape, dtype, Spec::replicated(shape.size())};
  whole.spec = resting(whole, false);
  const Value value = emit({.kind = Kind::input, .name = name}, std::move(whole));
  input_names_[value.id] = name;
  return value;
}

Value Builder::constant(double number) { return emit({.kind = Kind::constant, .attributes = number}, {}); }

Value Builder::parameter(const std::shared_ptr<const Parameter>& parameter, std::size_t dims, Members members) {
  if (!is_convertible(parameter->dtype)) {
    throw Error(fmt::format("{} is stored as {}, and only f32, bf16 and f16 weights can be run", parameter->name,
                            name_of(parameter->dtype)));
  }
  Spec stored = without_axes(parameter->spec, [&](const std::string& axis) { return program_.mesh.size(axis) == 1; });
  Shape shape = parameter->shape();
  while (!shape.empty() && shape.size() < dims) {
    shape.insert(shape.begin() + 1, 1);
    stored.dims.emplace(stored.dims.begin() + 1);
  }
  const Value shard = emit({.kind = Kind::load, .parameter = parameter, .members = std::move(members)},
                           {std::move(shape), DType::f32, stored});
  is_weight_[shard.id] = true;
  // fsdp cuts only storage, so the weight is gathered as it is reached.
  return moved(shard, without_axes(stored, [](const std::string& axis) { return axis == "fsdp"; }));
}

Value Builder::on_this_stage(Value value) {
  const ValueType from = type(value);
  if (from.stage == stage) return value;
  const auto [entry, is_new] = moves_.try_emplace({value.id, stage, from.spec});
  if (is_new) {
    entry->second = input_names_.contains(value.id) ? input(input_names_.at(value.id), from.shape, from.dtype)
                                                    : emit({.kind = Kind::move, .inputs = {value.id}}, from);
  }
  return entry->second;
}

Value Builder::moved(Value value, const Spec& spec) {
  value = on_this_stage(value);
  const ValueType from = type(value);
  if (lie_alike(from.shape, from.spec, spec, program_.mesh)) return value;
  const auto [entry, is_new] = moves_.try_emplace({value.id, stage, spec});
  if (is_new) {
    entry->second = input_names_.contains(value.id)
                        ? emit({.kind = Kind::input, .name = input_names_.at(value.id)}, {from.shape, from.dtype, spec})
                        : emit({.kind = Kind::move, .inputs = {value.id}}, {from.shape, from.dtype, spec});
    is_weight_[entry->second.id] = is_weight_[value.id];
  }
  return entry->second;
}

Spec Builder::resting(const ValueType& type, bool strictly) const {
  Spec spec{type.spec.dims};
  for (std::size_t d = 0; d < std::min(resting_axes_.size(), type.shape.size()); ++d) {
    if (type.shape[d] == 1 || resting_axes_[d].empty()) continue;
    spec.dims[d].clear();
    // A cut that loses an axis is dropped whole, since what is left of it would lie in another way.
    for (auto& cuts : spec.dims) {
      if (strictly &&
          std::ranges::any_of(cut_axes({{cuts}}), [&](const auto& axis) { return contains(resting_axes_[d], axis); }))
        cuts.clear();
    }
    const std::vector<std::string> taken = cut_axes(spec);
    std::vector<std::string> axes = resting_axes_[d];
    std::erase_if(axes, [&](const std::string& axis) { return contains(taken, axis); });
    if (!axes.empty()) spec.dims[d] = {{std::move(axes)}};
  }
  return spec;
}

Value Builder::settle(Value value, bool strictly) { return moved(value, resting(type(value), strictly)); }

Inference Builder::infer(const Op& op, const std::vector<Value>& inputs, const Data& attributes) const {
  Request request{.mesh = program_.mesh, .attributes = attributes, .inputs = {}};
  for (const Value value : inputs)
    request.inputs.push_back({type(value).shape, type(value).spec, is_weight_[value.id]});
  Inference inference = op.infer(request);
  if (inference.inputs.size() != inputs.size() || inference.outputs.empty())
    throw Error("its rule answers for the wrong number of tensors");
  for (std::size_t i = 0; i < inputs.size(); ++i) require_sound({type(inputs[i]).shape, inference.inputs[i].spec});
  std::ranges::for_each(inference.outputs, require_sound);
  return inference;
}

std::vector<Value> Builder::op(const std::string& name, std::vector<Value> inputs, const Data& attributes) {
  const auto& op = registry_.get<Op>(name);
  Inference inference;
  Signature signature;
  try {
    inference = infer(op, inputs, attributes);
    // A sum that must be taken anyway may as well end where activations rest: a reduce-scatter, not an all-reduce.
    bool changed = false;
    std::vector<Shape> shapes;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const Spec& wanted = inference.inputs[i].spec;
      const Spec held = type(inputs[i]).spec;
      shapes.push_back(type(inputs[i]).shape);
      if (held.partial.empty() || !wanted.partial.empty() || wanted.dims != held.dims) continue;
      // With more dims, the first two need not be batch and sequence.
      if (held.dims.size() > 3) continue;
      inputs[i] = settle(inputs[i], false);
      changed = true;
    }
    if (changed) inference = infer(op, inputs, attributes);
    signature = op.signature(shapes, attributes);
  } catch (...) {
    throw Error(fmt::format("{}: {}", credit<Op>(registry_, name), current_failure()));
  }

  Instruction instruction{.kind = Kind::op,
                          .path = path,
                          .name = name,
                          .attributes = attributes,
                          .op = &op,
                          .credit = credit<Op>(registry_, name)};
  for (std::size_t i = 0; i < inputs.size(); ++i)
    instruction.inputs.push_back(moved(inputs[i], inference.inputs[i].spec).id);
  std::vector<Value> results;
  for (Operand& output : inference.outputs) {
    instruction.outputs.push_back(program_.values.size());
    program_.values.push_back(
        {std::move(output.shape), signature.outputs.at(results.size()).dtype, std::move(output.spec), stage});
    results.push_back({instruction.outputs.back()});
  }
  is_weight_.resize(program_.values.size());
  program_.instructions.push_back(std::move(instruction));
  return results;
}

Value Builder::remember(const std::string& effect, Value value, std::int64_t capacity) {
  ValueType all = type(value);
  if (all.shape.size() < 2) throw Error("only a value with a batch and a sequence dim can be remembered");
  all.spec = {all.spec.dims};
  all.spec.dims[1].clear();
  // The effect keeps the spec that it was first given.
  all.spec = program_.effects.try_emplace(effect, all.spec).first->second;
  const Value rows = moved(value, all.spec);
  all.shape[1] = capacity;
  return emit({.kind = Kind::remember, .inputs = {rows.id}, .name = effect}, std::move(all));
}

void Builder::probe(Value value, std::int64_t terms) {
  program_.instructions.push_back(
      {.kind = Kind::probe, .path = path, .inputs = {value.id}, .attributes = {{"terms", terms}}});
}

}  // namespace shardwright
