#include "program/soundness.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <shardwright/text.hpp>

#include "program/engine.hpp"
#include "program/lowering.hpp"
#include "registry/blame.hpp"
#include "sharding/axes.hpp"

namespace shardwright {
namespace {

using Kind = Instruction::Kind;

void insist(bool condition, const std::string& otherwise) {
  if (!condition) throw Error(otherwise);
}

class Inspector {
 public:
  Inspector(const Registry& registry, const Program& program)
      : registry_(registry), program_(program), mesh_(program.mesh), is_made_(program.values.size()) {}

  void run() {
    std::string place;
    try {
      for (std::size_t v = 0; v < program_.values.size(); ++v) {
        place = fmt::format("value {}", v);
        check_type(program_.values[v]);
      }
      for (const auto& [name, state] : program_.states) {
        place = "the state " + name;
        check_type(state.type);
        insist(state.type.spec.partial.empty(), "it is partial");
      }
      for (std::size_t i = 0; i < program_.instructions.size(); ++i) {
        place = fmt::format("instruction {}", i);
        check(program_.instructions[i]);
      }
      for (const auto& [name, value] : program_.outputs) {
        place = "the output " + name;
        require_made(value);
      }
    } catch (...) {
      throw Error("the program cannot run", {.where = place, .cause = current_failure()});
    }
  }

 private:
  const ValueType& input(const Instruction& one) const { return program_.values[one.inputs[0]]; }
  const ValueType& output(const Instruction& one) const { return program_.values[one.outputs[0]]; }

  bool is_alike(const ValueType& type, const Shape& shape, const Spec& spec) const {
    require_sound({shape, spec});
    return type.shape == shape && lie_alike(shape, type.spec, spec, mesh_) &&
           (spec.partial.empty() || spec.reduction == type.spec.reduction);
  }

  bool is_alike(const ValueType& a, const ValueType& b) const {
    return a.dtype == b.dtype && a.stage == b.stage && is_alike(a, b.shape, b.spec);
  }

  void check_type(const ValueType& type) const {
    require_sound({type.shape, type.spec});
    insist(type.dtype == DType::f32 || (type.dtype == DType::i64 && type.spec.partial.empty()),
           "it is neither f32 nor whole ids of i64");
    insist(type.stage < mesh_.size("pp"), fmt::format("there is no stage {}", type.stage));
    for (const auto& axes : {cut_axes(type.spec), type.spec.partial}) {
      for (const std::string& axis : axes)
        insist(axis != "pp" && mesh_.has(axis), fmt::format("a stage's mesh has no axis `{}`", axis));
    }
    bytes_of(type.dtype, count(type.shape));
    region_of(type.spec, type.shape, mesh_, 0);
  }

  void require_made(std::size_t value) const {
    insist(value < is_made_.size() && is_made_[value], fmt::format("value {} is used before it is made", value));
  }

  void check(const Instruction& one) {
    for (const std::size_t value : one.inputs) require_made(value);
    for (const std::size_t value : one.outputs) {
      insist(value < is_made_.size() && !is_made_[value], fmt::format("value {} is unknown, or made twice", value));
      is_made_[value] = true;
    }
    if (one.kind == Kind::op) return check_op(one);
    const bool only_takes = one.kind == Kind::write_state || one.kind == Kind::probe;
    const bool takes = only_takes || one.kind == Kind::collective || one.kind == Kind::remember;
    insist(one.inputs.size() == (takes ? 1U : 0U) && one.outputs.size() == (only_takes ? 0U : 1U),
           "it has the wrong number of inputs or outputs");
    insist(takes || output(one).spec.partial.empty(), "it cannot yield a partial value");
    if (one.kind == Kind::constant) check_constant(one);
    if (one.kind == Kind::load) check_load(one);
    if (one.kind == Kind::collective) check_collective(one);
    if (one.kind == Kind::read_state || one.kind == Kind::write_state || one.kind == Kind::remember) check_state(one);
  }

  void check_constant(const Instruction& one) const {
    const Data::List numbers = one.attributes.is_list() ? one.attributes.as_list() : Data::List(1, one.attributes);
    insist(output(one).dtype == DType::f32 && std::ranges::all_of(numbers, &Data::is_number) &&
               (!one.attributes.is_list() || std::ssize(numbers) == count(output(one).shape)),
           "a constant is one number, or one for each element");
  }

  void check_load(const Instruction& one) const {
    insist(program_.weights.contains(one.name), fmt::format("there is no weight `{}`", one.name));
    const Program::Weight& weight = program_.weights.at(one.name);
    require_sound({weight.shape, weight.spec});
    insist(weight.members.empty() || (!weight.shape.empty() && weight.shape[0] == std::ssize(weight.members)),
           "the first dim of a stack must count its members");
    ValueType loaded = loaded_type(weight, output(one).shape.size(), mesh_);
    loaded.stage = output(one).stage;
    insist(is_alike(output(one), loaded), fmt::format("its result is not the weight `{}`", one.name));
  }

  void check_collective(const Instruction& one) const {
    const ValueType& from = input(one);
    const ValueType& to = output(one);
    insist(from.shape == to.shape && from.dtype == to.dtype, "a collective changes neither shape nor dtype");
    insist(to.spec.partial.empty() || to.spec.reduction == from.spec.reduction, "it changes the kind of reduction");
    Reshard needed{Collective::send, {"pp"}, to.spec};
    if (from.stage == to.stage) needed = one_collective(from.shape, from.spec, to.spec, mesh_);
    insist(from.stage == to.stage || is_alike(to, from.shape, from.spec), "it changes both stage and spec");
    insist(one.collective == needed.collective && std::ranges::is_permutation(one.axes, needed.axes),
           fmt::format("from {} to {} is {} over [{}], not {} over [{}]", to_string(from.spec), to_string(to.spec),
                       name_of(needed.collective), join(needed.axes), name_of(one.collective), join(one.axes)));
  }

  void check_state(const Instruction& one) const {
    insist(program_.states.contains(one.name), fmt::format("there is no state `{}`", one.name));
    const Program::State& state = program_.states.at(one.name);
    bool fits = state.is_cache == (one.kind == Kind::remember) &&
                is_alike(one.kind == Kind::write_state ? input(one) : output(one), state.type);
    if (fits && state.is_cache) {
      ValueType rows = state.type;
      fits = rows.shape.size() > 1 && rows.spec.dims[1].empty() && input(one).shape.size() > 1;
      if (fits) rows.shape[1] = input(one).shape[1];
      fits = fits && is_alike(input(one), rows);
    }
    insist(fits, fmt::format("it does not fit the state `{}`", one.name));
  }

  void check_op(const Instruction& one) const {
    const auto& op = registry_.get<Op>(one.name);
    Request request{.mesh = mesh_, .attributes = one.attributes, .inputs = {}};
    std::vector<Shape> shapes;
    insist(!one.outputs.empty(), "it has no result");
    for (const std::size_t value : one.inputs) {
      const ValueType& type = program_.values[value];
      insist(type.stage == output(one).stage, "an operand is on another stage");
      request.inputs.push_back({shapes.emplace_back(type.shape), type.spec});
    }
    const Signature signature = op.signature(shapes, one.attributes);
    for (std::size_t i = 0; i < one.outputs.size(); ++i) {
      const ValueType& type = program_.values[one.outputs[i]];
      insist(
          i < signature.outputs.size() && type.dtype == signature.outputs[i].dtype && type.stage == output(one).stage,
          fmt::format("result {} is not what `{}` yields", i, one.name));
    }
    // A rule goes by the operand that it meets first, and any of them may have been that one.
    bool is_served = obeys(one, op.infer(request));
    for (std::size_t i = 0; i < request.inputs.size() && !is_served; ++i) {
      request.inputs[i].pinned = true;
      is_served = obeys(one, op.infer(request));
      request.inputs[i].pinned = false;
    }
    insist(is_served, fmt::format("its operands and results do not lie as the rule of `{}` says", one.name));
  }

  bool obeys(const Instruction& one, const Inference& inference) const {
    const auto fits = [&](std::size_t value, const Operand& operand) {
      return is_alike(program_.values[value], operand.shape, operand.spec);
    };
    return std::ranges::equal(one.inputs, inference.inputs, fits) &&
           std::ranges::equal(one.outputs, inference.outputs, fits);
  }

  const Registry& registry_;
  const Program& program_;
  const Mesh& mesh_;
  std::vector<bool> is_made_;
};

}  // namespace

void require_valid(const Registry& registry, const Program& program) { Inspector(registry, program).run(); }

ValueType loaded_type(const Program::Weight& weight, std::size_t dims, const Mesh& mesh) {
  // A table of whole numbers, such as each token's experts, is loaded as ids are.
  const bool holds_ids = weight.members.empty() && (weight.dtype == DType::i64 || weight.dtype == DType::i32);
  ValueType type{weight.shape, holds_ids ? DType::i64 : DType::f32,
                 without_axes(weight.spec, [&](const std::string& axis) { return mesh.size(axis) == 1; })};
  while (!type.shape.empty() && type.shape.size() < dims) {
    type.shape.insert(type.shape.begin() + 1, 1);
    type.spec.dims.emplace(type.spec.dims.begin() + 1);
  }
  return type;
}

}  // namespace shardwright
