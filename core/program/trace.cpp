#include "program/trace.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/error.hpp>

#include "base/text.hpp"
#include "model/expression.hpp"
#include "program/builder.hpp"
#include "registry/blame.hpp"

namespace shardwright {
namespace {

using Values = std::vector<Value>;

/// Already says which module it came from.
struct LocatedError final : Error {
  using Error::Error;
};

class Tracer {
 public:
  Tracer(const Registry& known, Program& program, const TraceOptions& chosen, std::vector<std::string> batch_axes)
      : registry(known),
        options(chosen),
        builder(registry, program, std::move(batch_axes),
                options.sequence_parallel ? std::vector<std::string>{"cp", "tp"} : std::vector<std::string>{"cp"},
                options.capacity),
        stages_(program.mesh.size("pp")) {}

  /// Runs a module, or a list of them one after another. With `settles`, the results are left as activations rest.
  Values run(const std::string& path, const NodePtr& node, Values inputs, bool settles);

  /// Runs all the modules of a stack at once, as one whose parameters have a first dim that counts them.
  Value run_stack(const std::string& path, const Module& holder, std::int64_t copies, const Values& inputs);
  Value load(const std::string& path, const std::shared_ptr<const Parameter>& parameter, std::size_t dims);
  bool is_in_stack() const { return stack_.copies > 0; }

  const Registry& registry;
  const TraceOptions& options;
  Builder builder;

 private:
  Values run_module(const std::string& path, const Module& module, const Values& inputs);
  /// What each module of the running stack has where the first has `path`.
  template <class T>
  std::vector<std::shared_ptr<const T>> across_stack(const std::string& path) const;

  struct Stack {
    const Module* holder = nullptr;
    /// With `*` for the number.
    std::string path{};
    std::int64_t copies = 0;
    std::size_t input_dims = 0;
  };

  std::int64_t stages_;
  Stack stack_;
};

class ModuleGraph final : public Graph {
 public:
  ModuleGraph(Tracer& tracer, const std::string& path, const Module& module, const Values& inputs)
      : tracer_(tracer), path_(path), module_(module), inputs_(inputs) {}

  const Data& attributes() const override { return module_.attributes; }
  bool has(const std::string& role) const override { return module_.by_role(role) != nullptr; }
  Shape shape(Value value) const override { return tracer_.builder.type(value).shape; }
  const Values& inputs() const override { return inputs_; }

  Value parameter(const std::string& role) override {
    const auto parameter = part<Parameter>(role, "parameter");
    return tracer_.load(path_of(role), parameter, 0);
  }

  Value stacked_parameter(const std::string& role) override {
    const auto parameter = part<Parameter>(role, "parameter");
    return tracer_.load(path_of(role), parameter, shape(inputs_.front()).size());
  }

  Value call(const std::string& role, const Values& inputs) override {
    const auto child = part<Branch>(role, "child");
    if (const std::int64_t copies = module_.roles.at(role).copies; copies > 0)
      return tracer_.run_stack(path_, module_, copies, inputs);
    return tracer_.run(path_of(role), child, inputs, false).front();
  }

  Values ops(const std::string& name, const Values& inputs, const Data& attributes) override {
    return tracer_.builder.op(name, inputs, attributes);
  }

  Value remember(const std::string& role, Value value) override {
    part<Effect>(role, "effect");
    return tracer_.builder.remember(path_of(role), value);
  }

  Value state(const std::string& role) override {
    Shape shape;
    for (const Dim& dim : part<Effect>(role, "state")->dims) shape.push_back(dim.size);
    if (shape.empty()) throw Error(fmt::format("`{}` is a cache, which only remember() reads", role));
    if (tracer_.is_in_stack()) throw Error("the modules of a stack cannot have state");
    std::vector<std::vector<std::vector<Cut>>> cuts;
    for (const std::string& dim : module_.roles.at(role).dims) cuts.push_back(cuts_of_dim(dim));
    return tracer_.builder.state(path_of(role), inputs_.front(), shape, cuts);
  }

  void update(const std::string& role, Value value) override {
    part<Effect>(role, "state");
    tracer_.builder.update(path_of(role), value);
  }

  Value constant(const std::vector<double>& numbers, const Shape& shape) override {
    return tracer_.builder.constant(numbers, shape);
  }

 private:
  std::string path_of(const std::string& role) const { return join_path(path_, module_.roles.at(role).path); }

  /// How each of the module's parameters that has a dim of this name is cut along it.
  std::vector<std::vector<Cut>> cuts_of_dim(const std::string& name) const {
    std::vector<std::vector<Cut>> cuts;
    for (const auto& [role, declared] : module_.roles) {
      const auto parameter = module_.find_as<Parameter>(declared.path);
      const auto dim = std::ranges::find(declared.dims, name);
      if (parameter && dim != declared.dims.end()) cuts.push_back(parameter->spec.dims.at(dim - declared.dims.begin()));
    }
    return cuts;
  }

  template <class T>
  std::shared_ptr<T> part(const std::string& role, const char* what) const {
    auto node = std::dynamic_pointer_cast<T>(module_.by_role(role));
    if (!node) throw Error(fmt::format("it declares no {} `{}`", what, role));
    return node;
  }

  Tracer& tracer_;
  const std::string& path_;
  const Module& module_;
  const Values& inputs_;
};

/// Runs the steps that a family gave a block.
class Steps {
 public:
  Steps(Tracer& tracer, const std::string& path, const Module& module)
      : tracer_(tracer), path_(path), module_(module) {}

  Values run(const Values& inputs) {
    bind(module_.attributes["inputs"].as_texts(), inputs, module_.attributes["inputs"]);
    for (const Data& text : module_.attributes["steps"].as_list()) {
      const Step step = parse_step(text);
      // `y = c ? f(x)` is no step at all unless c holds.
      if (const Expression& chosen = decided(step.expression); !is_constant(chosen) || !constant(chosen).is_null())
        bind(step.results, values_of(chosen), text);
    }
    Values outputs;
    for (const Data& name : module_.attributes["outputs"].as_list())
      outputs.push_back(value_of({.kind = Expression::Kind::name, .text = name.as_text()}));
    return outputs;
  }

 private:
  /// An op's further results may be left unnamed.
  void bind(const std::vector<std::string>& names, const Values& values, const Data& where) {
    if (names.size() > values.size())
      throw Error(fmt::format("{} for {}", plural(std::ssize(values), "value"), plural(std::ssize(names), "name")),
                  {.where = where.origin()});
    for (std::size_t i = 0; i < names.size(); ++i) named_[names[i]] = values[i];
  }

  bool is_constant(const Expression& expression) const {
    if (expression.kind == Expression::Kind::name) return !named_.contains(expression.text);
    return std::ranges::all_of(expression.operands, [&](const Expression& operand) { return is_constant(operand); });
  }

  Data constant(const Expression& expression) const {
    const Data& known = module_.attributes["constants"];
    return evaluate(expression, [&](const std::string& name, bool /*optional*/) {
      if (std::ranges::count(known.as_table(), name, &Data::Entry::first) == 0)
        throw Error(fmt::format("`{}` is used before a step sets it", name));
      return known[name];
    });
  }

  const Expression& decided(const Expression& expression) const {
    return chosen_branch(expression, [&](const Expression& condition) { return constant(condition); });
  }

  Value value_of(const Expression& expression) { return values_of(expression).front(); }

  Values values_of(const Expression& expression) {
    const std::string& text = expression.text;
    if (is_constant(expression)) return {tracer_.builder.constant({constant(expression).as_real()})};
    if (expression.kind == Expression::Kind::name) return {named_.at(text)};
    if (text == "?:") return values_of(decided(expression));
    Values inputs;
    Data attributes;
    for (const Expression& operand : expression.operands) {
      if (operand.kind == Expression::Kind::keyword) {
        attributes.set(operand.text, constant(operand.operands.front()));
      } else {
        inputs.push_back(value_of(operand));
      }
    }
    if (const NodePtr child = module_.by_role(text))
      return tracer_.run(join_path(path_, module_.roles.at(text).path), child, inputs, true);
    const std::map<std::string, std::string> operators{
        {"+", "add"}, {"-", "subtract"}, {"*", "multiply"}, {"/", "divide"}};
    return tracer_.builder.op(operators.contains(text) ? operators.at(text) : text, inputs, attributes);
  }

  Tracer& tracer_;
  const std::string& path_;
  const Module& module_;
  std::map<std::string, Value> named_;
};

Values Tracer::run_module(const std::string& path, const Module& module, const Values& inputs) {
  if (inputs.empty()) throw Error("it is given no input");
  if (module.kind.empty()) {
    if (!module.attributes.has("steps")) throw Error("nothing says what it computes");
    return Steps(*this, path, module).run(inputs);
  }
  ModuleGraph graph(*this, path, module, inputs);
  Value result = registry.get<Layer>(module.kind).forward(graph, inputs.front());
  for (const auto& other : across_stack<Module>(path)) {
    if (other->addends != module.addends) throw Error("only some modules of its stack have an adapter");
  }
  for (const std::string& role : module.addends) result = graph.op("add", {result, graph.call(role, inputs)});
  return {result};
}

template <class T>
std::vector<std::shared_ptr<const T>> Tracer::across_stack(const std::string& path) const {
  std::vector<std::shared_ptr<const T>> all;
  for (std::int64_t i = 0; i < stack_.copies; ++i) {
    const std::string own = std::to_string(i) + path.substr(stack_.path.size());
    if (!all.emplace_back(stack_.holder->find_as<T>(own))) throw Error(fmt::format("its stack has no `{}`", own));
  }
  return all;
}

Value Tracer::run_stack(const std::string& path, const Module& holder, std::int64_t copies, const Values& inputs) {
  if (stack_.copies > 0) throw Error("a stack cannot run inside another");
  stack_ = {&holder, join_path(path, "*"), copies, builder.type(inputs.at(0)).shape.size()};
  const Value result = run(stack_.path, holder.find("0"), inputs, false).front();
  stack_ = {};
  return result;
}

Value Tracer::load(const std::string& path, const std::shared_ptr<const Parameter>& parameter, std::size_t dims) {
  Program::Weight weight{parameter->dtype, parameter->shape(), parameter->spec};
  if (stack_.copies == 0) return builder.weight(parameter->name, std::move(weight), dims);
  for (const auto& member : across_stack<Parameter>(path)) {
    if (member->shape() != weight.shape || member->spec != weight.spec)
      throw Error(fmt::format("{} and {} are of one stack, but differ in shape or cut", parameter->name, member->name));
    weight.members.push_back(member->name);
  }
  weight.shape.insert(weight.shape.begin(), stack_.copies);
  weight.spec.dims.insert(weight.spec.dims.begin(), {Member{0, stack_.copies, parameter->member.axes}.cut()});
  return builder.weight(path, std::move(weight), stack_.input_dims);
}

Values Tracer::run(const std::string& path, const NodePtr& node, Values inputs, bool settles) {
  if (const auto list = std::dynamic_pointer_cast<ModuleList>(node)) {
    // Each block's results replace the first of the inputs; the rest, such as an encoder's output, go to all.
    for (const auto& [name, child] : list->children()) {
      const auto* block = dynamic_cast<const Module*>(child.get());
      // Tensors that the family does not know may lie in the list too.
      if (block == nullptr || (block->kind.empty() && !block->attributes.has("steps"))) continue;
      const Values results = run(join_path(path, name), child, inputs, settles);
      inputs.resize(std::max(inputs.size(), results.size()));
      std::ranges::copy(results, inputs.begin());
    }
    return inputs;
  }
  const auto module = std::dynamic_pointer_cast<Module>(node);
  if (!module) throw Error(fmt::format("there is no module `{}`", path));
  const std::string outer = std::exchange(builder.path, path);
  if (module->cell != Module::every_cell) builder.stage = module->cell % stages_;
  Values results;
  try {
    if (module->is_block)
      std::ranges::transform(inputs, inputs.begin(), [&](Value value) { return builder.to_rest(value, true); });
    results = run_module(path, *module, inputs);
  } catch (const LocatedError&) {
    throw;
  } catch (...) {
    throw LocatedError(fmt::format(
        "cannot run {}{}: {}", path.empty() ? "the model" : path,
        module->kind.empty() ? "" : fmt::format(" ({})", credit<Layer>(registry, module->kind)), current_failure()));
  }
  for (Value& result : results) {
    if (settles) result = builder.to_rest(result, module->is_block);
    const ValueType& input = builder.type(inputs.front());
    if (options.probes)
      builder.probe(result, input.dtype == DType::f32 && !input.shape.empty() ? input.shape.back() : 1);
  }
  builder.path = outer;
  return results;
}

/// fsdp and ep, and every axis that cuts no weight and has no other job.
std::vector<std::string> batch_axes_of(const PlannedModel& model) {
  std::set<std::string> busy{"pp", "cp", "tp"};
  for (const auto& group : model.alike) {
    for (std::string& axis : cut_axes(model.plan.tensors[group.front()].spec)) busy.insert(std::move(axis));
  }
  std::vector<std::string> axes;
  for (const Axis& axis : model.plan.mesh.axes()) {
    if (axis.name == "fsdp" || axis.name == "ep" || !busy.contains(axis.name)) axes.push_back(axis.name);
  }
  return axes;
}

}  // namespace

std::vector<std::string> input_names(const PlannedModel& model) {
  if (model.root->attributes.has("inputs")) return model.root->attributes["inputs"].as_texts();
  throw Error("the model cannot be run",
              {.cause = "no family says what it computes", .works = "--family NAME, or a family file of your own"});
}

Program trace(const PlannedModel& model, const Registry& registry, const TraceOptions& options) {
  if (const auto reasons = model.root->attributes["unsupported"].as_texts(); !reasons.empty()) {
    throw Error("the model cannot be run",
                {.cause = fmt::format("its config asks for {}, which the family `{}` does not implement", join(reasons),
                                      model.plan.family)});
  }
  Program program{.mesh = model.plan.mesh, .states = options.states};
  Tracer tracer(registry, program, options, batch_axes_of(model));
  Values inputs;
  const bool is_whole = options.path.empty();
  for (const std::string& name : is_whole ? input_names(model) : std::vector{options.inputs.front().name}) {
    const auto input = std::ranges::find(options.inputs, name, &ProgramInput::name);
    if (input == options.inputs.end()) throw Error(fmt::format("the input {} is not given", name));
    inputs.push_back(tracer.builder.input(name, input->shape, input->dtype));
  }
  const Values results = tracer.run(options.path, is_whole ? model.root : model.root->find(options.path), inputs, true);
  const std::vector<std::string> names =
      is_whole ? model.root->attributes["outputs"].as_texts() : std::vector<std::string>{"output"};
  for (std::size_t i = 0; i < names.size(); ++i) program.outputs.emplace_back(names[i], results[i].id);
  return program;
}

}  // namespace shardwright
