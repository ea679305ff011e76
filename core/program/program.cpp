#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <shardwright/gradients.hpp>
#include <shardwright/program.hpp>
#include <shardwright/text.hpp>

#include "registry/blame.hpp"

namespace shardwright {
namespace {

using Kind = Instruction::Kind;

/// What made a value, before any collective that it has been through since.
const Instruction& origin_of(const Program& program, std::size_t before, std::size_t value) {
  while (before-- > 0) {
    const Instruction& maker = program.instructions[before];
    if (!contains(maker.outputs, value)) continue;
    if (maker.kind != Kind::collective) return maker;
    value = maker.inputs[0];
  }
  throw Error(fmt::format("no instruction makes value {}", value));
}

Reason reason_at(const Program& program, const Instruction& user, std::size_t operand, bool is_for_result) {
  const auto number = static_cast<std::size_t>(&user - program.instructions.data());
  const Instruction& origin = origin_of(program, number, user.inputs[operand]);
  Reason reason{user.name, user.path, operand, origin.name, is_for_result};
  if (user.kind != Kind::op) reason.op = user.kind == Kind::remember ? "remember" : "update";
  if (origin.kind == Kind::op) reason.tensor = "the result of " + origin.name;
  if (origin.kind == Kind::constant) reason.tensor = "a constant";
  return reason;
}

/// The first instruction that computes with the collective's result. Later ones only share it.
std::optional<Reason> reader_of(const Program& program, std::size_t collective) {
  std::vector<std::size_t> values = program.instructions[collective].outputs;
  for (const Instruction& reader : std::span(program.instructions).subspan(collective + 1)) {
    const auto operand = std::ranges::find_first_of(reader.inputs, values);
    if (operand == reader.inputs.end() || reader.kind == Kind::probe) continue;
    if (reader.kind != Kind::collective)
      return reason_at(program, reader, static_cast<std::size_t>(operand - reader.inputs.begin()), false);
    values.push_back(reader.outputs[0]);
  }
  return std::nullopt;
}

/// The op that made the collective's input, and its operand that lies over the same axes: a weight, if one does.
std::optional<Reason> maker_of(const Program& program, std::size_t collective) {
  const Instruction& instruction = program.instructions[collective];
  const Instruction& maker = origin_of(program, collective, instruction.inputs[0]);
  if (maker.kind != Kind::op || maker.inputs.empty()) return std::nullopt;
  std::optional<Reason> chosen;
  for (std::size_t i = 0; i < maker.inputs.size(); ++i) {
    const Spec& spec = program.values[maker.inputs[i]].spec;
    const auto lies_over = [&](const std::string& axis) {
      return contains(cut_axes(spec), axis) || contains(spec.partial, axis);
    };
    if (std::ranges::none_of(instruction.axes, lies_over)) continue;
    Reason reason = reason_at(program, maker, i, true);
    if (program.weights.contains(reason.tensor)) return reason;
    if (!chosen) chosen = std::move(reason);
  }
  return chosen ? chosen : reason_at(program, maker, 0, true);
}

}  // namespace

std::string_view name_of(Collective collective) {
  constexpr std::array names{"slice", "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send", "copy"};
  return names.at(static_cast<std::size_t>(collective));
}

Cost cost_on(const Registry& registry, const Program& program, const Instruction& op, std::int64_t rank) {
  const auto arrays = [&](const std::vector<std::size_t>& ids) {
    std::vector<Array> all;
    for (const std::size_t id : ids) {
      const ValueType& type = program.values[id];
      const Region region = region_of(type.spec, type.shape, program.mesh, rank);
      all.push_back({type.shape, region, shape_of(region), type.dtype});
    }
    return all;
  };
  const auto& priced = registry.get<Op>(op.name);
  try {
    Cost cost = priced.cost({arrays(op.inputs), arrays(op.outputs), op.attributes});
    for (const double figure : {cost.flops, cost.elements, cost.scores, cost.fill.value_or(1)}) {
      if (!(figure >= 0 && figure < 1e30)) throw Error(fmt::format("it states a cost of {}", figure));
    }
    return cost;
  } catch (...) {
    throw Error(fmt::format("cannot estimate {}: {}: {}", op.path, credit<Op>(registry, op.name), current_failure()));
  }
}

std::vector<Communication> communications_of(const Registry& registry, const Program& program) {
  std::vector<Communication> all;
  std::vector<double> fills(program.values.size(), 1);
  std::vector<std::string_view> weights(program.values.size());
  const auto held = [&](std::size_t value) {
    return count(region_of(program.values[value].spec, program.values[value].shape, program.mesh, 0));
  };
  for (std::size_t i = 0; i < program.instructions.size(); ++i) {
    const Instruction& instruction = program.instructions[i];
    if (instruction.kind == Kind::load) weights[instruction.outputs[0]] = instruction.name;
    if (instruction.kind != Kind::op && instruction.kind != Kind::collective) continue;
    double fill = 1;
    for (const std::size_t value : instruction.inputs) fill = std::min(fill, fills[value]);
    if (instruction.kind == Kind::op) fill = cost_on(registry, program, instruction, 0).fill.value_or(fill);
    for (const std::size_t value : instruction.outputs) fills[value] = fill;
    if (instruction.kind == Kind::op) continue;
    const std::size_t from = instruction.inputs[0];
    const std::size_t to = instruction.outputs[0];
    weights[to] = weights[from];
    if (instruction.collective != Collective::slice)
      all.push_back({i, std::max(held(from), held(to)), fill, std::string(weights[to])});
  }
  return all;
}

Reason reason_for(const Program& program, std::size_t collective) {
  const Instruction& instruction = program.instructions.at(collective);
  if (instruction.kind != Kind::collective) throw Error(fmt::format("instruction {} is no collective", collective));
  std::optional<Reason> reason = instruction.is_between_modules ? maker_of(program, collective) : std::nullopt;
  if (!reason) reason = reader_of(program, collective);
  if (!reason) reason = maker_of(program, collective);
  // Such as a weight that a layer returns as it is.
  return reason.value_or(
      Reason{"output", instruction.path, 0, origin_of(program, collective, instruction.inputs[0]).name});
}

Reason reason_for(const Program& program, const Gradients::Cause& cause) {
  const Instruction& one = program.instructions.at(cause.instruction);
  return one.kind == Kind::op ? reason_at(program, one, cause.operand, false) : reason_for(program, cause.instruction);
}

}  // namespace shardwright
