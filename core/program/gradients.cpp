// Each rank runs an op's backward kernel on the parts that its forward kernel had. So a gradient has the cuts of its
// tensor, and is partial over each axis along which the op's results differ and the tensor does not. That is what the
// factor engine answers for one result, and it holds as well for several, and for rules that factors cannot say.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <shardwright/error.hpp>
#include <shardwright/gradients.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>

#include "model/tree.hpp"
#include "program/holders.hpp"
#include "program/lowering.hpp"
#include "registry/blame.hpp"
#include "sharding/axes.hpp"

namespace shardwright {
namespace {

using Kind = Instruction::Kind;
using Axes = std::vector<std::string>;

/// `axes` stay sorted.
void unite(Axes& axes, const Axes& more) {
  for (const std::string& axis : more) {
    if (!contains(axes, axis)) axes.insert(std::ranges::upper_bound(axes, axis), axis);
  }
}

Axes outside(Axes axes, const Axes& others) {
  std::erase_if(axes, [&](const std::string& axis) { return contains(others, axis); });
  return axes;
}

/// The layers that are no other layer's part.
class OuterLayers {
 public:
  explicit OuterLayers(const Model& model) {
    walk("", *model.root, [&](const std::string& path, const NodePtr& node) {
      const auto* module = node_as<Module>(*node);
      if (module == nullptr || module->kind.empty()) return true;
      add(path, *module, path);
      return false;
    });
  }

  /// The path of the one that holds the module; empty if none does.
  std::string_view around(std::string_view path) const {
    for (std::size_t dot = path.find('.');; dot = path.find('.', dot + 1)) {
      if (const auto found = layers_.find(path.substr(0, dot)); found != layers_.end()) return found->second;
      if (dot == std::string_view::npos) return {};
    }
  }

 private:
  void add(const std::string& path, const Branch& branch, const std::string& layer) {
    layers_[path] = layer;
    if (stem_of(path) == path) return;
    // It has no path of its own, so its parts lie beside it.
    for (const auto& [name, child] : branch.children()) {
      if (const auto* below = node_as<Branch>(*child)) add(join_path(path, name), *below, layer);
    }
  }

  std::map<std::string, std::string, std::less<>> layers_;
};

/// What one reader, or several, give to the gradient of a value.
struct Addend {
  /// The value whose cuts it has: its own, or a slice of that, beyond which it is 0.
  std::size_t like = 0;
  Axes partial{};
  /// The first of those readers.
  std::size_t reader = 0;
  std::optional<Gradients::Cause> cause{};
};

class BackwardPass {
 public:
  BackwardPass(const Registry& registry, const Model& model, const Program& program, const GradientOptions& options)
      : registry_(registry),
        program_(program),
        layers_(model),
        facts_(program.values.size()),
        produced_(program.instructions.size()) {
    gradients_.specs.resize(program.values.size());
    for (std::size_t i = 0; i < program.instructions.size(); ++i) survey(i, options);
    gradients_.replicas = program.mesh.size(data_axes_);
    unite(data_axes_, {"cp", "dp", "fsdp"});
  }

  Gradients run() && {
    for (const auto& [name, value] : program_.outputs) give(value, {value, {}, program_.instructions.size()});
    for (std::size_t i = program_.instructions.size(); i-- > 0;) go_back_through(i);
    std::ranges::stable_sort(gradients_.collectives, std::greater{}, &Gradients::Step::instruction);
    for (const auto& [name, uses] : uses_) add_sums(name, uses);
    std::ranges::stable_sort(gradients_.sums, {}, &Gradients::Sum::load);
    return std::move(gradients_);
  }

 private:
  struct Facts {
    bool wants_gradient = false;
    /// It depends on an input, and not on weights alone.
    bool is_activation = false;
    Axes cut_over{};
    std::vector<Addend> addends{};
  };

  /// Of all the loads of one weight.
  struct Uses {
    std::size_t first = 0;
    std::vector<std::int64_t> stages{};
    std::optional<Addend> gradient{};
  };

  const Spec& spec_of(std::size_t value) const { return program_.values[value].spec; }

  /// The numbers of the operands that get a gradient.
  std::vector<std::size_t> produced_by(const Instruction& op) const {
    try {
      const auto& rule = registry_.get<Op>(op.name);
      std::vector<std::size_t> produced = rule.backward(op.inputs.size()).produced;
      std::erase_if(produced, [&](std::size_t operand) { return !rule.reaches(operand, op.attributes); });
      for (const std::size_t operand : produced) {
        if (operand >= op.inputs.size())
          throw Error(fmt::format("it gives a gradient to input {}, and has {}", operand, op.inputs.size()));
      }
      return produced;
    } catch (...) {
      throw Error(fmt::format("cannot go back through {}: {}: {}", op.path.empty() ? "the model" : op.path,
                              credit<Op>(registry_, op.name), current_failure()));
    }
  }

  void survey(std::size_t number, const GradientOptions& options) {
    const Instruction& one = program_.instructions[number];
    const auto wants = [&](std::size_t operand) { return facts_[one.inputs[operand]].wants_gradient; };
    bool wants_gradient = one.kind == Kind::load || (one.kind == Kind::input && options.of_inputs);
    if (one.kind == Kind::op) {
      produced_[number] = produced_by(one);
      wants_gradient = std::ranges::any_of(produced_[number], wants);
    }
    if (one.kind == Kind::collective || one.kind == Kind::remember) wants_gradient = wants(0);
    const bool is_activation = one.kind == Kind::input ||
                               std::ranges::any_of(one.inputs, [&](std::size_t v) { return facts_[v].is_activation; });
    for (const std::size_t value : one.outputs) {
      facts_[value] = {wants_gradient && program_.values[value].dtype == DType::f32, is_activation,
                       cut_axes(spec_of(value))};
    }
    if (one.kind == Kind::input && !spec_of(one.outputs[0]).dims.empty())
      unite(data_axes_, outside(cut_axes({{spec_of(one.outputs[0]).dims[0]}}), {"tp"}));
  }

  void give(std::size_t value, Addend addend) {
    if (facts_[value].wants_gradient) facts_[value].addends.push_back(std::move(addend));
  }

  /// The axes that cut the addend and not the value.
  Axes finer_axes(const Addend& addend, std::size_t value) const {
    return outside(facts_[addend.like].cut_over, facts_[value].cut_over);
  }

  /// With zeros around it, a slice's gradient is a partial sum of the whole's.
  Addend padded(Addend addend, std::size_t value) const {
    if (addend.like != value) unite(addend.partial, finer_axes(addend, value));
    addend.like = value;
    return addend;
  }

  /// An addend that is complete joins partial ones for nothing: one rank alone adds it.
  void add_to(std::optional<Addend>& total, Addend addend, std::size_t value) const {
    if (!total) {
      total = std::move(addend);
      return;
    }
    if (total->like != addend.like) {
      total = padded(std::move(*total), value);
      addend = padded(std::move(addend), value);
    }
    unite(total->partial, addend.partial);
    total->reader = std::min(total->reader, addend.reader);
    if (addend.cause) total->cause = addend.cause;
  }

  bool repeats(std::size_t value, std::size_t dim) const {
    return !holders_of(spec_of(value).dims[dim], program_.values[value].shape[dim], program_.mesh).groups.empty();
  }

  bool repeats(std::size_t value) const {
    for (std::size_t d = 0; d < spec_of(value).dims.size(); ++d) {
      if (repeats(value, d)) return true;
    }
    return false;
  }

  /// Empty for what runs between layers.
  std::string_view layer_of(std::size_t instruction) const {
    if (instruction == program_.instructions.size()) return {};
    const Instruction& one = program_.instructions[instruction];
    const bool is_between =
        one.is_between_modules || (one.kind == Kind::collective && one.collective == Collective::send);
    return is_between ? std::string_view() : layers_.around(one.path);
  }

  /// `step` has all but the collective.
  void reshard(Gradients::Step step) {
    const Spec to = step.to;
    for (Reshard& next : lower_reshard(program_.values[step.value].shape, step.from, to, program_.mesh)) {
      step.collective = next.collective;
      step.axes = std::move(next.axes);
      step.to = next.spec;
      if (step.collective != Collective::slice) gradients_.collectives.push_back(step);
      step.from = std::move(next.spec);
    }
  }

  /// What is partial over the data axes stays so, since the weights' gradients are summed over those anyway.
  Addend completed(Addend addend, std::size_t value, std::string_view layer) {
    if (outside(finer_axes(addend, value), data_axes_).empty()) addend = padded(std::move(addend), value);
    const Axes summed = outside(addend.partial, data_axes_);
    Addend complete{value, outside(addend.partial, summed), addend.reader};
    if (summed.empty() && addend.like == value) return complete;
    reshard({.value = value,
             .instruction = addend.reader,
             .path = layer.empty() ? program_.instructions[addend.reader].path : std::string(layer),
             .from = {spec_of(addend.like).dims, addend.partial},
             .to = {spec_of(value).dims, complete.partial},
             .cause = addend.cause});
    return complete;
  }

  /// The sum of all that the value's readers give it.
  std::optional<Addend> gradient_of(std::size_t value, std::size_t maker) {
    std::vector<Addend> addends = std::move(facts_[value].addends);
    const Instruction& made_by = program_.instructions[maker];
    // Layers share a collective that their ops asked for, and so its reverse.
    const bool is_shared =
        made_by.kind == Kind::collective && !made_by.is_between_modules && made_by.collective != Collective::send;
    const bool may_leave = facts_[value].is_activation && !is_shared;
    std::optional<Addend> total;
    std::map<std::string_view, std::optional<Addend>> leaving;
    for (Addend& addend : addends) {
      const std::string_view layer = may_leave && addend.cause ? layer_of(addend.reader) : std::string_view();
      const bool leaves = may_leave && addend.cause && (layer.empty() || layer != layer_of(maker));
      add_to(leaves ? leaving[layer] : total, std::move(addend), value);
    }
    for (auto& [layer, addend] : leaving) {
      if (addend) add_to(total, completed(std::move(*addend), value, layer), value);
    }
    if (!total) return total;
    // Only a collective over the same axes can use that it is a slice.
    if (total->like != value && !outside(finer_axes(*total, value), made_by.axes).empty())
      total = padded(std::move(*total), value);
    gradients_.specs[value] = Spec{spec_of(total->like).dims, total->partial};
    return total;
  }

  void go_back_through(std::size_t number) {
    const Instruction& one = program_.instructions[number];
    if (one.kind == Kind::op) return through_op(number);
    if (one.outputs.empty()) return;
    std::optional<Addend> gradient = gradient_of(one.outputs[0], number);
    if (one.kind == Kind::load) return through_load(number, std::move(gradient));
    if (!gradient || one.inputs.empty()) return;
    gradient->reader = number;
    if (one.kind == Kind::collective && one.collective == Collective::slice) {
      through_slice(number, std::move(*gradient));
    } else if (one.kind == Kind::collective && one.collective != Collective::send) {
      through_collective(number, *gradient);
    } else {
      through_handover(number, padded(std::move(*gradient), one.outputs[0]));
    }
  }

  void through_op(std::size_t number) {
    const Instruction& op = program_.instructions[number];
    std::optional<Addend> incoming;
    Axes differing;
    for (const std::size_t result : op.outputs) {
      std::optional<Addend> gradient = gradient_of(result, number);
      if (!gradient) continue;
      gradient->like = op.outputs[0];
      add_to(incoming, std::move(*gradient), op.outputs[0]);
      unite(differing, facts_[result].cut_over);
      unite(differing, spec_of(result).partial);
    }
    if (!incoming) return;
    unite(differing, incoming->partial);
    for (const std::size_t operand : produced_[number]) {
      const std::size_t value = op.inputs[operand];
      Addend addend{value, outside(outside(differing, facts_[value].cut_over), spec_of(value).partial), number};
      if (const Axes own = outside(addend.partial, data_axes_); !own.empty())
        addend.cause = outside(own, incoming->partial).empty() ? incoming->cause : Gradients::Cause{number, operand};
      give(value, std::move(addend));
    }
  }

  void through_slice(std::size_t number, Addend gradient) {
    const std::size_t whole = program_.instructions[number].inputs[0];
    if (!gradient.cause && !outside(finer_axes(gradient, whole), data_axes_).empty())
      gradient.cause = Gradients::Cause{number, 0};
    // Where ranks overlap, their parts are shares, and cannot simply be put side by side.
    if (finer_axes(gradient, whole).empty() || repeats(gradient.like) || repeats(whole))
      gradient = padded(std::move(gradient), whole);
    give(whole, std::move(gradient));
  }

  void through_collective(std::size_t number, const Addend& gradient) {
    const Instruction& one = program_.instructions[number];
    const std::size_t value = one.inputs[0];
    const Spec& own = spec_of(value);
    Spec from{spec_of(gradient.like).dims, gradient.partial};
    for (std::size_t d = 0; d < from.dims.size(); ++d) {
      if (!repeats(gradient.like, d) || (!own.dims[d].empty() && own.dims[d].front() == from.dims[d].front())) continue;
      unite(from.partial, cut_axes({{from.dims[d]}}));
      from.dims[d].clear();
    }
    Addend addend{value, outside(outside(from.partial, facts_[value].cut_over), own.partial), number};
    if (!outside(addend.partial, data_axes_).empty()) addend.cause = gradient.cause.value_or(Gradients::Cause{number});
    reshard({.value = value,
             .instruction = number,
             .path = one.path,
             .from = std::move(from),
             .to = {own.dims, addend.partial}});
    give(value, std::move(addend));
  }

  /// To another stage, or into a cache: the gradient goes back as it lies.
  void through_handover(std::size_t number, Addend gradient) {
    const Instruction& one = program_.instructions[number];
    gradient.like = one.inputs[0];
    if (one.kind == Kind::collective) {
      const Spec spec{spec_of(gradient.like).dims, gradient.partial};
      gradients_.collectives.push_back({gradient.like, number, one.path, Collective::send, one.axes, spec, spec});
    }
    give(one.inputs[0], std::move(gradient));
  }

  void through_load(std::size_t number, std::optional<Addend> gradient) {
    const Instruction& load = program_.instructions[number];
    Uses& uses = uses_[load.name];
    uses.first = number;
    if (const std::int64_t stage = program_.values[load.outputs[0]].stage; !contains(uses.stages, stage))
      uses.stages.insert(std::ranges::upper_bound(uses.stages, stage), stage);
    if (!gradient) return;
    // All its loads lie alike.
    if (uses.gradient) gradient->like = uses.gradient->like;
    add_to(uses.gradient, std::move(*gradient), load.outputs[0]);
  }

  void add_sums(const std::string& name, const Uses& uses) {
    if (!uses.gradient) return;
    using enum Gradients::Sum::Kind;
    const ValueType& type = program_.values[uses.gradient->like];
    const auto add = [&](Gradients::Sum::Kind kind, Axes axes) -> Gradients::Sum& {
      const std::int64_t elements = count(region_of(type.spec, type.shape, program_.mesh, 0));
      return gradients_.sums.emplace_back(Gradients::Sum{name, kind, std::move(axes), {}, elements, uses.first});
    };
    const Axes beside_cuts = outside(uses.gradient->partial, data_axes_);
    if (!beside_cuts.empty()) add(replicated, beside_cuts).cause = uses.gradient->cause;
    const Spec gathered = without_axes(type.spec, [](const std::string& axis) { return axis == "fsdp"; });
    for (std::size_t d = 0; d < type.shape.size(); ++d) {
      Holders holders = holders_of(gathered.dims[d], type.shape[d], program_.mesh);
      if (holders.groups.empty()) continue;
      Shape shared = shape_of(region_of(gathered, type.shape, program_.mesh, 0));
      shared[d] = holders.shared;
      Gradients::Sum& sum = add(repeated, std::move(holders.axes));
      sum.holders = std::move(holders.groups);
      sum.elements = count(shared);
    }
    if (uses.stages.size() > 1) add(tied, {"pp"}).holders = {uses.stages};
    if (Axes axes = outside(uses.gradient->partial, beside_cuts); !axes.empty()) add(data_parallel, std::move(axes));
  }

  const Registry& registry_;
  const Program& program_;
  OuterLayers layers_;
  /// Those that give ranks different tokens in every layer.
  Axes data_axes_;
  std::vector<Facts> facts_;
  /// For each op.
  std::vector<std::vector<std::size_t>> produced_;
  std::map<std::string, Uses> uses_;
  Gradients gradients_;
};

Data gradient_data(const Spec& spec) {
  Data data{{"spec", to_data(spec)}};
  if (!spec.partial.empty()) data.set("partial", spec.partial);
  return data;
}

}  // namespace

std::string_view name_of(Gradients::Sum::Kind kind) {
  constexpr std::array names{"replicated", "repeated", "tied", "data_parallel"};
  return names.at(static_cast<std::size_t>(kind));
}

Gradients gradients_of(const Registry& registry, const Model& model, const Program& program,
                       const GradientOptions& options) {
  return BackwardPass(registry, model, program, options).run();
}

Data to_data(const Gradients& gradients) {
  Data::List specs;
  Data::List collectives;
  Data::List sums;
  for (const std::optional<Spec>& spec : gradients.specs) specs.push_back(spec ? gradient_data(*spec) : Data());
  for (const Gradients::Step& step : gradients.collectives) {
    collectives.push_back({{"value", step.value},
                           {"instruction", step.instruction},
                           {"path", step.path},
                           {"collective", name_of(step.collective)},
                           {"axes", step.axes},
                           {"from", gradient_data(step.from)},
                           {"to", gradient_data(step.to)}});
  }
  for (const Gradients::Sum& sum : gradients.sums) {
    sums.push_back(
        {{"weight", sum.weight}, {"kind", name_of(sum.kind)}, {"axes", sum.axes}, {"elements", sum.elements}});
    if (!sum.holders.empty()) sums.back().set("holders", sum.holders);
  }
  return {{"specs", std::move(specs)},
          {"collectives", std::move(collectives)},
          {"sums", std::move(sums)},
          {"replicas", gradients.replicas}};
}

}  // namespace shardwright
