#include "spmd/program.hpp"

#include <algorithm>

namespace shardwright {

std::vector<Communication> communications_of(const Program& program) {
  std::vector<Communication> all;
  std::vector<const Parameter*> weights(program.values.size());
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind == Instruction::Kind::load) weights[instruction.outputs[0]] = instruction.parameter.get();
    if (instruction.kind != Instruction::Kind::move) continue;
    const Parameter* weight = weights[instruction.outputs[0]] = weights[instruction.inputs[0]];
    const ValueType& from = program.values[instruction.inputs[0]];
    const ValueType& to = program.values[instruction.outputs[0]];
    const auto held = [&](const ValueType& type) { return count(region_of(type.spec, type.shape, program.mesh, 0)); };
    std::vector<Collective> collectives = collectives_between(from.shape, from.spec, to.spec, program.mesh);
    if (from.stage != to.stage) collectives.push_back({"send", {"pp"}});
    for (Collective& collective : collectives)
      all.push_back({instruction.path, std::move(collective), from.shape, std::max(held(from), held(to)), weight});
  }
  return all;
}

}  // namespace shardwright
