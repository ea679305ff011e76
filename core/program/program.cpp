#include "program/program.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "registry/blame.hpp"

namespace shardwright {

namespace {

double fill_of(const Instruction& instruction, const Program& program, const std::vector<double>& fills) {
  double emptiest = 1;
  for (const std::size_t value : instruction.inputs) emptiest = std::min(emptiest, fills[value]);
  if (instruction.op == nullptr) return emptiest;
  return cost_on(0, program, instruction).fill.value_or(emptiest);
}

}  // namespace

Cost cost_on(std::int64_t rank, const Program& program, const Instruction& instruction) {
  const auto arrays = [&](const std::vector<std::size_t>& ids) {
    std::vector<Array> all;
    for (const std::size_t id : ids) {
      const ValueType& type = program.values[id];
      const Region region = region_of(type.spec, type.shape, program.mesh, rank);
      all.push_back({type.shape, region, shape_of(region), type.dtype});
    }
    return all;
  };
  try {
    Cost cost = instruction.op->cost({arrays(instruction.inputs), arrays(instruction.outputs), instruction.attributes});
    for (const double figure : {cost.flops, cost.elements, cost.scores, cost.fill.value_or(1)}) {
      if (!(figure >= 0 && figure < 1e30)) throw Error(fmt::format("it states a cost of {}", figure));
    }
    return cost;
  } catch (...) {
    throw Error(fmt::format("cannot estimate {}: {}: {}", instruction.path, instruction.credit, current_failure()));
  }
}

std::vector<Communication> communications_of(const Program& program) {
  std::vector<Communication> all;
  std::vector<double> fills(program.values.size(), 1);
  std::vector<const Parameter*> weights(program.values.size());
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind == Instruction::Kind::load) weights[instruction.outputs[0]] = instruction.parameter.get();
    if (instruction.kind == Instruction::Kind::op || instruction.kind == Instruction::Kind::move) {
      const double fill = fill_of(instruction, program, fills);
      for (const std::size_t value : instruction.outputs) fills[value] = fill;
    }
    if (instruction.kind != Instruction::Kind::move) continue;
    const Parameter* weight = weights[instruction.outputs[0]] = weights[instruction.inputs[0]];
    const ValueType& from = program.values[instruction.inputs[0]];
    const ValueType& to = program.values[instruction.outputs[0]];
    const auto held = [&](const ValueType& type) { return count(region_of(type.spec, type.shape, program.mesh, 0)); };
    std::vector<Collective> collectives = collectives_between(from.shape, from.spec, to.spec, program.mesh);
    if (from.stage != to.stage) collectives.push_back({"send", {"pp"}});
    for (Collective& collective : collectives)
      all.push_back({instruction.path, std::move(collective), from.shape, std::max(held(from), held(to)), weight,
                     fills[instruction.outputs[0]]});
  }
  return all;
}

}  // namespace shardwright
