#include "program/builder.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

#include "program/engine.hpp"
#include "program/soundness.hpp"
#include "registry/blame.hpp"
#include "sharding/axes.hpp"

namespace shardwright {
namespace {

using Kind = Instruction::Kind;

}  // namespace

Builder::Builder(const Registry& registry, Program& program, std::vector<std::string> batch_axes,
                 std::vector<std::string> sequence_axes, std::int64_t capacity)
    : registry_(registry),
      program_(program),
      resting_axes_{std::move(batch_axes), std::move(sequence_axes)},
      capacity_(capacity) {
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

Value Builder::constant(const std::vector<double>& numbers, const Shape& shape) {
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; }) ||
      (numbers.size() != 1 && std::ssize(numbers) != count(shape))) {
    throw Error(
        fmt::format("{} cannot be a constant of shape {}", plural(std::ssize(numbers), "number"), bracketed(shape)));
  }
  return emit({.kind = Kind::constant, .attributes = numbers.size() == 1 ? Data(numbers.front()) : Data(numbers)},
              {shape, DType::f32, Spec::replicated(shape.size())});
}

Value Builder::weight(const std::string& name, Program::Weight weight, std::size_t dims) {
  const ValueType loaded = loaded_type(weight, dims, program_.mesh);
  if (loaded.dtype == DType::f32 && !is_convertible(weight.dtype)) {
    throw Error(
        fmt::format("{} is stored as {}, and only f32, bf16 and f16 weights can be run", name, name_of(weight.dtype)));
  }
  const Value shard = emit({.kind = Kind::load, .name = name}, loaded);
  if (!program_.weights.contains(name)) program_.weights[name] = std::move(weight);
  is_weight_[shard.id] = true;
  // fsdp cuts only storage, so the weight is gathered as it is reached.
  return resharded(shard, without_axes(type(shard).spec, [](const std::string& axis) { return axis == "fsdp"; }));
}

Value Builder::on_this_stage(Value value) {
  if (type(value).stage == stage) return value;
  const ValueType from = type(value);
  const auto [entry, is_new] = resharded_.try_emplace({value.id, stage, from.spec});
  if (!is_new) return entry->second;
  if (input_names_.contains(value.id)) return entry->second = input(input_names_.at(value.id), from.shape, from.dtype);
  return entry->second = emit(
             {.kind = Kind::collective, .inputs = {value.id}, .collective = Collective::send, .axes = {"pp"}}, from);
}

Value Builder::resharded(Value value, const Spec& spec, bool is_between_modules) {
  // Nothing has read it yet, so it can be kept as it is wanted.
  if (const auto unplaced = unplaced_states_.extract(value.id); unplaced && spec.partial.empty()) {
    program_.values[value.id].spec = spec;
    if (capacity_ > 0) program_.states.at(unplaced.mapped()).type.spec = spec;
  }
  value = on_this_stage(value);
  if (type(value).spec == spec) return value;
  const ValueType from = type(value);
  auto steps = lowered_.find(std::tie(from.shape, from.spec, spec));
  if (steps == lowered_.end()) {
    steps =
        lowered_
            .emplace(std::tie(from.shape, from.spec, spec), lower_reshard(from.shape, from.spec, spec, program_.mesh))
            .first;
  }
  if (rereads_inputs && !steps->second.empty() && input_names_.contains(value.id)) {
    const auto [entry, is_new] = resharded_.try_emplace({value.id, stage, spec});
    if (is_new)
      entry->second = emit({.kind = Kind::input, .name = input_names_.at(value.id)}, {from.shape, from.dtype, spec});
    return entry->second;
  }
  for (const Reshard& step : steps->second) {
    const auto [entry, is_new] = resharded_.try_emplace({value.id, stage, step.spec});
    if (is_new) {
      entry->second = emit({.kind = Kind::collective,
                            .inputs = {value.id},
                            .collective = step.collective,
                            .axes = step.axes,
                            .is_between_modules = is_between_modules},
                           {from.shape, from.dtype, step.spec});
      is_weight_[entry->second.id] = is_weight_[value.id];
    }
    value = entry->second;
  }
  return value;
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

Value Builder::to_rest(Value value, bool strictly) { return resharded(value, resting(type(value), strictly), true); }

Value Builder::to_rest_with_whole_features(Value value) {
  ValueType whole = type(value);
  whole.spec = Spec::replicated(whole.shape.size());
  return resharded(value, resting(whole, true), true);
}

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
      inputs[i] = resharded(inputs[i], resting(type(inputs[i]), false));
      changed = true;
    }
    if (changed) inference = infer(op, inputs, attributes);
    signature = op.signature(shapes, attributes);
  } catch (...) {
    throw Error(fmt::format("{}: {}", credit<Op>(registry_, name), current_failure()));
  }

  Instruction instruction{.kind = Kind::op, .path = path, .name = name, .attributes = attributes};
  for (std::size_t i = 0; i < inputs.size(); ++i)
    instruction.inputs.push_back(resharded(inputs[i], inference.inputs[i].spec).id);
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

Value Builder::state(const std::string& name, Value input, const Shape& shape,
                     const std::vector<std::vector<std::vector<Cut>>>& cuts) {
  if (const auto read = states_read_.find(name); read != states_read_.end()) return read->second;
  if (type(input).shape.empty()) throw Error("only a layer whose input has a batch dim can have state");
  ValueType kept{{type(input).shape[0]}, DType::f32, {{type(input).spec.dims[0]}}, stage};
  for (std::size_t d = 0; d < shape.size(); ++d) {
    const std::vector<std::string> taken = cut_axes(kept.spec);
    kept.shape.push_back(shape[d]);
    std::vector<Cut>& own = kept.spec.dims.emplace_back();
    for (const std::vector<Cut>& offered : cuts[d]) {
      const Spec spec = without_axes(
          {{offered}}, [&](const std::string& axis) { return axis == "fsdp" || program_.mesh.size(axis) == 1; });
      const std::vector<std::string> axes = cut_axes(spec);
      if (own.empty() && std::ranges::find_first_of(axes, taken) == axes.end()) own = spec.dims.front();
    }
  }
  const bool is_placed = program_.states.contains(name);
  if (capacity_ > 0) kept = program_.states.try_emplace(name, Program::State{kept}).first->second.type;
  const Value value = emit(capacity_ > 0 ? Instruction{.kind = Kind::read_state, .name = name}
                                         : Instruction{.kind = Kind::constant, .attributes = 0.0},
                           std::move(kept));
  if (!is_placed) unplaced_states_[value.id] = name;
  return states_read_[name] = value;
}

void Builder::update(const std::string& name, Value value) {
  const auto read = states_read_.extract(name);
  if (!read) throw Error(fmt::format("it updates the state {} twice, or without reading it", name));
  const ValueType kept = type(read.mapped());
  if (type(value).shape != kept.shape || type(value).dtype != kept.dtype) {
    throw Error(fmt::format("the state {} holds floats {}, and is updated with {} {}", name, bracketed(kept.shape),
                            name_of(type(value).dtype), bracketed(type(value).shape)));
  }
  unplaced_states_.erase(read.mapped().id);
  if (capacity_ == 0) return;
  const Value placed = resharded(value, kept.spec);
  program_.instructions.push_back({.kind = Kind::write_state, .path = path, .inputs = {placed.id}, .name = name});
}

Value Builder::remember(const std::string& name, Value value) {
  if (capacity_ == 0) return value;
  ValueType all = type(value);
  if (all.shape.size() < 2) throw Error("only a value with a batch and a sequence dim can be remembered");
  all.spec = {all.spec.dims};
  all.spec.dims[1].clear();
  all.shape[1] = capacity_;
  all.stage = stage;
  // The cache keeps the spec that it was first given.
  const ValueType& kept = program_.states.try_emplace(name, Program::State{all, true}).first->second.type;
  if (kept.shape != all.shape || kept.dtype != all.dtype)
    throw Error(fmt::format("the cache {} is given rows of two shapes or dtypes", name));
  const Value rows = resharded(value, kept.spec);
  return emit({.kind = Kind::remember, .inputs = {rows.id}, .name = name}, kept);
}

void Builder::probe(Value value, std::int64_t terms) {
  program_.instructions.push_back(
      {.kind = Kind::probe, .path = path, .inputs = {value.id}, .attributes = {{"terms", terms}}});
}

}  // namespace shardwright
