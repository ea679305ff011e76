#include "execute/sweep.hpp"

#include <algorithm>
#include <shardwright/error.hpp>
#include <shardwright/op.hpp>

namespace shardwright {
namespace {

class SweepFinder {
 public:
  SweepFinder(const Registry& registry, const Program& program, std::size_t first_load)
      : registry_(registry),
        program_(program),
        sweep_{{}, program.instructions[first_load].outputs[0], first_load},
        members_(program.values[sweep_.stack].shape[0]),
        mesh_({{axis, members_}}) {
    add({first_load, {}, {0}});
  }

  /// The tensors of a stack, or one tensor that was lined up with a stack's input.
  static bool loads_stack(const Program& program, const Instruction& instruction) {
    if (instruction.kind != Instruction::Kind::load) return false;
    const Program::Weight& weight = program.weights.at(instruction.name);
    const Shape& shape = program.values[instruction.outputs[0]].shape;
    return (!weight.members.empty() || shape.size() > weight.shape.size()) && shape[0] > 1;
  }

  /// It starts no earlier than `least`.
  Sweep find(std::size_t least) && {
    for (std::size_t i = sweep_.end(); i < program_.instructions.size() && takes(i); ++i) {
    }
    if (sweep_.steps.size() == 1) return std::move(sweep_);
    while (sweep_.begin > least && takes_before(sweep_.begin - 1)) {
    }
    return std::move(sweep_);
  }

 private:
  static constexpr const char* axis = "member";

  void add(Sweep::Step step) {
    const std::vector<std::size_t>& outputs = program_.instructions[step.instruction].outputs;
    for (std::size_t i = 0; i < outputs.size(); ++i) made_[outputs[i]] = step.outputs[i];
    const bool is_first = step.instruction < sweep_.begin;
    if (is_first) sweep_.begin = step.instruction;
    sweep_.steps.insert(is_first ? sweep_.steps.begin() : sweep_.steps.end(), std::move(step));
  }

  /// Whether the sweep can go on past this instruction.
  bool takes(std::size_t number) {
    const Instruction& instruction = program_.instructions[number];
    if (instruction.kind == Instruction::Kind::constant) return true;
    if (instruction.kind == Instruction::Kind::load) {
      const bool is_stack = loads_stack(program_, instruction);
      if (is_stack && program_.values[instruction.outputs[0]].shape[0] != members_) return false;
      if (is_stack) add({number, {}, {0}});
      return true;
    }
    if (instruction.kind == Instruction::Kind::collective && sweep_.steps.size() == 1 &&
        !made_.contains(instruction.inputs[0])) {
      sweep_.begin = number + 1;
      return true;
    }
    if (instruction.kind != Instruction::Kind::op) return false;
    Sweep::Along inputs;
    for (const std::size_t value : instruction.inputs)
      inputs.push_back(made_.contains(value) ? made_[value] : std::nullopt);
    if (std::ranges::none_of(inputs, [](const auto& dim) { return dim.has_value(); })) return true;
    std::optional<Sweep::Step> step = inferred(number, Direction::forward, inputs, {});
    if (!step) return false;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i] && step->inputs[i] != inputs[i]) return false;
    }
    const bool sums = !std::ranges::all_of(step->outputs, [](const auto& dim) { return dim.has_value(); });
    add(std::move(*step));
    return !sums;
  }

  /// An op just before joins if the sweep wants its one result member by member, and in no other way.
  bool takes_before(std::size_t number) {
    const Instruction& instruction = program_.instructions[number];
    if (instruction.kind != Instruction::Kind::op || instruction.outputs.size() != 1) return false;
    Sweep::Along wanted;
    for (std::size_t later = sweep_.begin; later < sweep_.end(); ++later) {
      const auto step = std::ranges::find(sweep_.steps, later, &Sweep::Step::instruction);
      const std::vector<std::size_t>& inputs = program_.instructions[later].inputs;
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        if (inputs[i] == instruction.outputs[0])
          wanted.push_back(step == sweep_.steps.end() ? std::nullopt : step->inputs[i]);
      }
    }
    if (wanted.empty() || !wanted[0] || std::ranges::count(wanted, wanted[0]) != std::ssize(wanted)) return false;
    wanted.resize(1);
    std::optional<Sweep::Step> step =
        inferred(number, Direction::reverse, Sweep::Along(instruction.inputs.size()), wanted);
    if (!step || step->outputs != wanted) return false;
    add(std::move(*step));
    return true;
  }

  std::vector<Operand> operands(const std::vector<std::size_t>& values, const Sweep::Along& along) const {
    std::vector<Operand> all;
    for (std::size_t i = 0; i < along.size(); ++i) {
      const Shape& shape = program_.values[values[i]].shape;
      Spec& spec = all.emplace_back(Operand{shape, Spec::replicated(shape.size())}).spec;
      if (const auto dim = along[i]) spec.dims[*dim] = {{{axis}}};
    }
    return all;
  }

  /// What the op's rule makes of a mesh with a rank for each member. Nothing if that is of no use.
  std::optional<Sweep::Step> inferred(std::size_t number, Direction direction, const Sweep::Along& inputs,
                                      const Sweep::Along& outputs) const {
    const Instruction& op = program_.instructions[number];
    Inference inference;
    try {
      inference = registry_.get<Op>(op.name).infer(
          {direction, mesh_, op.attributes, operands(op.inputs, inputs), operands(op.outputs, outputs)});
    } catch (const Error&) {
      return std::nullopt;
    }
    if (inference.inputs.size() != op.inputs.size() || inference.outputs.size() != op.outputs.size())
      return std::nullopt;
    Sweep::Step step{number, {}, {}};
    for (const bool is_result : {false, true}) {
      for (const Operand& operand : is_result ? inference.outputs : inference.inputs) {
        std::optional<std::size_t>& along = (is_result ? step.outputs : step.inputs).emplace_back();
        for (std::size_t d = 0; d < operand.spec.dims.size(); ++d) {
          if (operand.spec.dims[d].empty()) continue;
          if (operand.shape[d] != members_ || ranges_of(operand.spec.dims[d], members_, mesh_, 1) != Ranges{{1, 2}})
            return std::nullopt;
          along = d;
        }
        const bool is_sum = !operand.spec.partial.empty() && operand.spec.reduction == Reduction::sum;
        if (is_result ? !along && !is_sum : !operand.spec.partial.empty()) return std::nullopt;
      }
    }
    return step;
  }

  const Registry& registry_;
  const Program& program_;
  Sweep sweep_;
  std::int64_t members_;
  Mesh mesh_;
  /// The results of its steps, and the dim that counts the members in each.
  std::map<std::size_t, std::optional<std::size_t>> made_;
};

}  // namespace

std::map<std::size_t, Sweep> sweeps_in(const Registry& registry, const Program& program) {
  std::map<std::size_t, Sweep> sweeps;
  std::size_t covered = 0;
  for (std::size_t i = 0; i < program.instructions.size(); i = std::max(i + 1, covered)) {
    if (!SweepFinder::loads_stack(program, program.instructions[i])) continue;
    Sweep sweep = SweepFinder(registry, program, i).find(covered);
    if (sweep.steps.size() == 1) continue;
    covered = sweep.end();
    sweeps.emplace(sweep.begin, std::move(sweep));
  }
  return sweeps;
}

}  // namespace shardwright
