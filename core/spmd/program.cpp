#include "spmd/program.hpp"

#include <algorithm>

namespace shardwright {

namespace {

double fill_of(const Instruction& instruction, const Program& program, const std::vector<double>& fills) {
  double emptiest = 1;
  for (const std::size_t value : instruction.inputs) emptiest = std::min(emptiest, fills[value]);
  if (instruction.op == nullptr) return emptiest;
  Kernel kernel{.inputs = {}, .outputs = {}, .attributes = instruction.attributes};
  const auto whole_of = [&](std::size_t value) {
    const ValueType& type = program.values[value];
    return Array{type.shape, whole(type.shape), type.shape, type.dtype};
  };
  std::ranges::transform(instruction.inputs, std::back_inserter(kernel.inputs), whole_of);
  std::ranges::transform(instruction.outputs, std::back_inserter(kernel.outputs), whole_of);
  return instruction.op->cost(kernel).fill.value_or(emptiest);
}

}  // namespace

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
