#include <fmt/format.h>

#include <map>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/program.hpp>
#include <shardwright/text.hpp>

#include "model/facts.hpp"
#include "model/steps.hpp"
#include "model/tree.hpp"
#include "plan/draft.hpp"
#include "plan/stages.hpp"
#include "program/builder.hpp"
#include "program/calls.hpp"
#include "program/step_runner.hpp"
#include "registry/blame.hpp"
#include "sharding/axes.hpp"

namespace shardwright {
namespace {

using Values = std::vector<Value>;

std::vector<std::size_t> ids_of(const Values& values) {
  std::vector<std::size_t> ids(values.size());
  std::ranges::transform(values, ids.begin(), &Value::id);
  return ids;
}

/// Already says which module it came from.
struct LocatedError final : Error {
  using Error::Error;
};

class Tracer {
 public:
  Tracer(const Registry& known, const Model& model, const Plan& plan, Program& program, const TraceOptions& chosen,
         std::vector<std::string> batch_axes)
      : registry(known),
        options(chosen),
        builder(registry, program, std::move(batch_axes),
                options.sequence_parallel ? std::vector<std::string>{"cp", "tp"} : std::vector<std::string>{"cp"},
                options.capacity),
        index(plan),
        cells_(cells_of(*model.root, plan.cells)),
        stages_(program.mesh.size("pp")) {}

  /// Goes on to the stage of the block, or whatever else the family runs, at `path`. Any other path changes nothing.
  void enter(const std::string& path) {
    if (const auto cell = cells_.find(path); cell != cells_.end() && cell->second != every_cell)
      builder.stage = cell->second % stages_;
  }

  /// Runs a module, or a list of them one after another. With `rests`, the results are left as activations rest.
  Values run(const std::string& path, const NodePtr& node, Values inputs, bool rests);

  /// Runs all the modules of a stack at once, as one whose parameters have a first dim that counts them.
  Value run_stack(const std::string& path, const Module& holder, std::int64_t copies, const Values& inputs);
  Value load(const std::string& path, const std::shared_ptr<const Parameter>& parameter, std::size_t dims);
  bool is_in_stack() const { return stack_.copies > 0; }

  /// Shipped layers and families mean the shipped ops, whatever a user has registered under their names.
  Values op(const std::string& name, bool is_shipped, const Values& inputs, const Data& attributes) {
    return builder.op(is_shipped ? registry.shipped_name<Op>(name) : name, inputs, attributes);
  }

  const Registry& registry;
  const TraceOptions& options;
  Builder builder;
  PlanIndex index;
  /// How often each layer that keeps state has been run, by path.
  std::map<std::string, std::int64_t> calls;
  /// Whether the running module has used a stack of its own.
  bool holds_stack = false;
  /// The values that all the family's steps share.
  NamedValues model_wide;
  /// Not null under trace_calls().
  std::vector<Call>* recorded = nullptr;

 private:
  void rest(Values& results, const Module& module);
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

  std::map<std::string, std::int64_t> cells_;
  std::int64_t stages_;
  Stack stack_;
  std::optional<std::size_t> running_call_;
};

class ModuleGraph final : public StepScope {
 public:
  ModuleGraph(Tracer& tracer, const std::string& path, const Module& module, Values inputs)
      : tracer_(tracer),
        path_(path),
        module_(module),
        inputs_(std::move(inputs)),
        is_shipped_(!module.kind.empty() && tracer.registry.is_shipped<Layer>(module.kind)) {}

  const Data& attributes() const override { return module_.attributes; }
  bool has(const std::string& role) const override { return module_.by_role(role) != nullptr; }
  Shape shape(Value value) const override { return tracer_.builder.type(value).shape; }
  const Values& inputs() const override { return inputs_; }

  Value parameter(const std::string& role) override {
    const auto parameter = part<Parameter>(role, "parameter");
    if (module_.kind.empty()) tracer_.enter(path_of(role));
    return tracer_.load(path_of(role), parameter, 0);
  }

  Value stacked_parameter(const std::string& role) override {
    const auto parameter = part<Parameter>(role, "parameter");
    tracer_.holds_stack = true;
    return tracer_.load(path_of(role), parameter, shape(inputs_.front()).size());
  }

  Value call(const std::string& role, const Values& inputs) override {
    const auto child = part<Branch>(role, "child");
    if (const std::int64_t copies = module_.roles.at(role).copies; copies > 0)
      return tracer_.run_stack(path_, module_, copies, inputs);
    return run_child(role, child, inputs).front();
  }

  Values ops(const std::string& name, const Values& inputs, const Data& attributes) override {
    return tracer_.op(name, is_shipped_, inputs, attributes);
  }

  Value remember(const std::string& role, Value value) override {
    if (!part<Effect>(role, "effect")->dims.empty())
      throw Error(fmt::format("`{}` is a state of fixed shape, which state() reads and update() writes", role));
    if (!remembered_.insert(role).second) throw Error(fmt::format("it adds to the cache `{}` twice in one pass", role));
    return tracer_.builder.remember(state_name(role), value);
  }

  Value state(const std::string& role) override {
    Shape shape;
    for (const Dim& dim : part<Effect>(role, "state")->dims) shape.push_back(dim.size);
    if (shape.empty()) throw Error(fmt::format("`{}` is a cache, which only remember() reads", role));
    if (tracer_.is_in_stack()) throw Error("the modules of a stack cannot have state");
    std::vector<std::vector<std::vector<Cut>>> cuts;
    for (const std::string& dim : module_.roles.at(role).dims) cuts.push_back(cuts_of_dim(dim));
    return tracer_.builder.state(state_name(role), inputs_.front(), shape, cuts);
  }

  void update(const std::string& role, Value value) override {
    part<Effect>(role, "state");
    tracer_.builder.update(state_name(role), value);
    has_updated_state_ = true;
  }

  Value constant(const std::vector<double>& numbers, const Shape& shape) override {
    return tracer_.builder.constant(numbers, shape);
  }

  Values run(const std::string& name, const Values& inputs, const Data& keywords) override {
    const NodePtr node = module_.by_role(name);
    if (node && inputs.empty()) throw Error(fmt::format("`{}` is given no input", name));
    if (node && node_as<Effect>(*node) != nullptr) return {remember(name, inputs.front())};
    if (node && module_.roles.at(name).copies > 0) return {call(name, inputs)};
    if (node) return run_child(name, node, inputs);
    if (const Layer::StepFunction function = function_named(name)) {
      if (inputs.empty()) throw Error(fmt::format("`{}` is given no input", name));
      const Values outer = std::exchange(inputs_, inputs);
      Values results = function(*this, inputs, keywords);
      inputs_ = outer;
      if (results.empty()) throw Error(fmt::format("its function `{}` gives nothing", name));
      return results;
    }
    static const std::map<std::string, std::string> operators{
        {"+", "add"}, {"-", "subtract"}, {"*", "multiply"}, {"/", "divide"}};
    return tracer_.op(operators.contains(name) ? operators.at(name) : name, module_.steps->is_shipped, inputs,
                      keywords);
  }

 private:
  Values run_child(const std::string& role, const NodePtr& child, const Values& inputs) {
    // A recurrence may leave a head near 0, and a norm would then magnify its rounding. So that is compared first.
    if (has_updated_state_ && tracer_.options.probes && !inputs.empty()) {
      const std::string outer = std::exchange(tracer_.builder.path, path_of(role));
      const Shape input = shape(inputs.front());
      tracer_.builder.probe(inputs.front(), input.empty() ? 1 : input.back());
      tracer_.builder.path = outer;
    }
    has_updated_state_ = false;
    // Within a layer, sums stay partial for as long as the rules allow.
    return tracer_.run(path_of(role), child, inputs, module_.kind.empty());
  }

  /// Null if the module's layer has none of that name.
  Layer::StepFunction function_named(const std::string& name) const {
    if (module_.kind.empty()) return {};
    const auto& layer = tracer_.registry.get<Layer>(module_.kind);
    if (name != "forward") return layer.functions()[name];
    return [&layer](Graph& g, const Values& inputs, const Data& keywords) {
      keywords.allow_only({});
      return Values{layer.forward(g, inputs.front())};
    };
  }

  std::string path_of(const std::string& role) const { return join_path(path_, module_.roles.at(role).path); }

  /// A layer that runs several times in a pass has a history for each.
  std::string state_name(const std::string& role) {
    if (call_ == 0) call_ = ++tracer_.calls[path_];
    return call_ == 1 ? path_of(role) : fmt::format("{}#{}", path_of(role), call_);
  }

  /// How each of the module's parameters that has a dim of this name is cut along it.
  std::vector<std::vector<Cut>> cuts_of_dim(const std::string& name) const {
    std::vector<std::vector<Cut>> cuts;
    for (const auto& [role, declared] : module_.roles) {
      const auto parameter = module_.find_as<Parameter>(declared.path);
      const auto dim = std::ranges::find(declared.dims, name);
      if (parameter && dim != declared.dims.end())
        cuts.push_back(tracer_.index.of(path_of(role), *parameter).spec.dims.at(dim - declared.dims.begin()));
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
  Values inputs_;
  bool is_shipped_;
  std::int64_t call_ = 0;
  /// Since it last ran a child.
  bool has_updated_state_ = false;
  std::set<std::string> remembered_;
};

Values Tracer::run_module(const std::string& path, const Module& module, const Values& inputs) {
  if (inputs.empty()) throw Error("it is given no input");
  if (module.kind.empty() && !module.steps) throw Error("nothing says what it computes");
  ModuleGraph graph(*this, path, module, inputs);
  Values results = module.steps ? run_steps(module, graph, model_wide)
                                : Values{registry.get<Layer>(module.kind).forward(graph, inputs.front())};
  for (const auto& other : across_stack<Module>(path)) {
    if (other->addends != module.addends) throw Error("only some modules of its stack have an adapter");
  }
  for (const std::string& role : module.addends)
    results.at(0) = op("add", true, {results.at(0), graph.call(role, inputs)}, {}).front();
  return results;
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
  holds_stack = true;
  return result;
}

Value Tracer::load(const std::string& path, const std::shared_ptr<const Parameter>& parameter, std::size_t dims) {
  // A framework has kernels for doubles.
  const DType dtype = recorded != nullptr && parameter->dtype == DType::f64 ? DType::f32 : parameter->dtype;
  if (stack_.copies == 0) {
    const PlannedTensor& tensor = index.of(path, *parameter);
    return builder.weight(tensor.name, {dtype, tensor.shape, tensor.spec}, dims);
  }
  const auto members = across_stack<Parameter>(path);
  const auto planned = [&](std::size_t i) -> const PlannedTensor& {
    // The path matters only for a parameter with no name.
    if (!members[i]->name.empty()) return index.of(path, *members[i]);
    return index.of(std::string(path).replace(stack_.path.size() - 1, 1, std::to_string(i)), *members[i]);
  };
  const PlannedTensor& first = planned(0);
  Program::Weight weight{dtype, first.shape, first.spec};
  for (std::size_t i = 0; i < members.size(); ++i) {
    const PlannedTensor& member = planned(i);
    if (member.shape != first.shape || member.spec != first.spec)
      throw Error(fmt::format("{} and {} are of one stack, but differ in shape or cut", first.name, member.name));
    weight.members.push_back(member.name);
  }
  weight.shape.insert(weight.shape.begin(), stack_.copies);
  weight.spec.dims.insert(weight.spec.dims.begin(), {Member{0, stack_.copies, first.member.axes}.cut()});
  return builder.weight(path, std::move(weight), stack_.input_dims);
}

void Tracer::rest(Values& results, const Module& module) {
  for (Value& result : results) {
    result = recorded != nullptr && !module.kind.empty() ? builder.to_rest_with_whole_features(result)
                                                         : builder.to_rest(result, module.is_block);
  }
}

Values Tracer::run(const std::string& path, const NodePtr& node, Values inputs, bool rests) {
  if (const auto list = std::dynamic_pointer_cast<ModuleList>(node)) {
    // Each block's results replace the first of the inputs; the rest, such as an encoder's output, go to all.
    for (const auto& [name, child] : list->children()) {
      const auto* block = dynamic_cast<const Module*>(child.get());
      // Tensors that the family does not know may lie in the list too.
      if (block == nullptr || (block->kind.empty() && !block->steps)) continue;
      const Values results = run(join_path(path, name), child, inputs, rests);
      inputs.resize(std::max(inputs.size(), results.size()));
      std::ranges::copy(results, inputs.begin());
    }
    return inputs;
  }
  const auto module = std::dynamic_pointer_cast<Module>(node);
  if (!module) throw Error(fmt::format("there is no module `{}`", path));
  const std::string outer = std::exchange(builder.path, path);
  enter(path);
  const bool outer_holds_stack = std::exchange(holds_stack, false);
  Call call{.path = path, .parent = running_call_, .begin = builder.instruction_count()};
  if (recorded != nullptr) {
    running_call_ = recorded->size();
    recorded->emplace_back();
  }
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
  call.inputs = ids_of(inputs);
  call.outputs = ids_of(results);
  call.resting = builder.instruction_count();
  if (rests) rest(results, *module);
  call.end = builder.instruction_count();
  if (const auto number = std::exchange(running_call_, call.parent)) recorded->at(*number) = std::move(call);
  for (const Value result : results) {
    const ValueType& input = builder.type(inputs.front());
    // A result for each member of a stack is compared once they are combined, so they need not all be held at once.
    const bool is_by_member = path != options.path && (is_in_stack() || holds_stack);
    if (options.probes && !is_by_member)
      builder.probe(result, input.dtype == DType::f32 && !input.shape.empty() ? input.shape.back() : 1);
  }
  builder.path = outer;
  holds_stack = outer_holds_stack;
  return results;
}

/// fsdp and ep, and every axis that cuts no weight and has no other job.
std::vector<std::string> batch_axes_of(const Plan& plan) {
  const auto cuts_weights = [&](const std::string& axis) {
    return std::ranges::any_of(plan.tensors,
                               [&](const PlannedTensor& one) { return contains(cut_axes(one.spec), axis); });
  };
  std::vector<std::string> axes;
  for (const auto& [name, size] : plan.mesh.axes()) {
    if (name == "pp" || name == "cp" || name == "tp") continue;
    if (contains(standard_axes, name) || !cuts_weights(name)) axes.push_back(name);
  }
  return axes;
}

Program trace_into(const Registry& registry, const Model& model, const Plan& plan, const TraceOptions& options,
                   std::vector<Call>* calls) {
  if (!model.unsupported.empty()) {
    throw Error("the model cannot be run",
                {.cause = fmt::format("its config asks for {}, which the family `{}` does not implement",
                                      join(model.unsupported), model.family)});
  }
  const bool is_whole = options.path.empty();
  if (is_whole) require_steps(model);
  Program program{.mesh = plan.mesh, .states = options.states};
  Tracer tracer(registry, model, plan, program, options, batch_axes_of(plan));
  tracer.recorded = calls;
  tracer.builder.rereads_inputs = calls == nullptr || is_whole;
  Values inputs;
  for (const std::string& name : is_whole ? model.root->steps->inputs : std::vector{options.inputs.at(0).name}) {
    const auto input = std::ranges::find(options.inputs, name, &ProgramInput::name);
    if (input == options.inputs.end()) throw Error(fmt::format("the input {} is not given", name));
    inputs.push_back(tracer.builder.input(name, input->shape, input->dtype));
  }
  for (const ProgramInput& input : options.inputs) {
    if (const InputRule* rule = facts_of(*model.root).input(input.name);
        is_whole && rule != nullptr && rule->is_optional)
      tracer.model_wide["model." + input.name] = {tracer.builder.input(input.name, input.shape, input.dtype)};
  }
  // A module inside a block is on that block's stage.
  for (std::size_t dot = options.path.find('.'); dot != std::string::npos; dot = options.path.find('.', dot + 1))
    tracer.enter(options.path.substr(0, dot));
  const Values results = tracer.run(options.path, is_whole ? model.root : model.root->find(options.path), inputs, true);
  const std::vector<std::string> names = is_whole ? model.root->steps->outputs : std::vector<std::string>{"output"};
  for (std::size_t i = 0; i < names.size(); ++i) program.outputs.emplace_back(names[i], results[i].id);
  return program;
}

}  // namespace

Program trace(const Registry& registry, const Model& model, const Plan& plan, const TraceOptions& options) {
  return trace_into(registry, model, plan, options, nullptr);
}

Program trace_calls(const Registry& registry, const Model& model, const Plan& plan, const TraceOptions& options,
                    std::vector<Call>& calls) {
  return trace_into(registry, model, plan, options, &calls);
}

}  // namespace shardwright
