#include "api/cpp/live_model.hpp"

#include <fmt/format.h>

#include <shardwright/gradients.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/stage_plan.hpp>
#include <shardwright/text.hpp>

#include "job/samples.hpp"
#include "model/facts.hpp"
#include "model/tree.hpp"
#include "program/calls.hpp"

namespace shardwright {
namespace {

/// Neither is 1, so that both dims can be cut.
constexpr std::int64_t traced_batch = 2;
constexpr std::int64_t traced_length = 16;

DType held_dtype(const Data& name) {
  if (const std::optional<DType> dtype = parse_dtype(name.as_text())) return *dtype;
  throw Error(fmt::format("there is no dtype `{}`", name.as_text()));
}

StateDict held_state(const Data& held) {
  StateDict state;
  state.config = held["config"];
  state.config.set_origin("the config of " + held.text("name"));
  for (const auto& [name, tensor] : held.at("tensors").as_table())
    state.tensors.push_back({name, held_dtype(tensor.at("dtype")), tensor.at("shape").as_ints()});
  return state;
}

/// The paths of the nearest modules below it that have a kind.
std::vector<std::string> parts_below(const std::string& path, const Module& module) {
  std::vector<std::string> paths;
  walk(path, module, [&](const std::string& own, const NodePtr& node) {
    const auto* part = node_as<Module>(*node);
    if (part == nullptr || part->kind.empty()) return true;
    paths.push_back(own);
    return false;
  });
  return paths;
}

Data module_data(const std::string& path, const Module& module) {
  Data::Table roles;
  for (const auto& [role, declared] : module.roles) {
    Data& entry = roles.emplace_back(role, Data{{"path", declared.path}}).second;
    if (const auto parameter = module.find_as<Parameter>(declared.path)) {
      entry.set("tensor", parameter->name);
      entry.set("dims", declared.dims);
    }
  }
  return {{"kind", module.kind},
          {"attributes", module.attributes},
          {"roles", std::move(roles)},
          {"children", parts_below(path, module)}};
}

/// Each table also gets `origins`, the file and line of each of its keys, since their meaning is checked elsewhere.
Data located(const Registry& registry, const Data& live) {
  Data tables = live;
  for (const auto& [kind, table] : live.as_table()) {
    if (!conventions_in(registry)["live"].has(kind)) registry.get<Layer>(kind, table.origin());
    Data::Table origins;
    for (const auto& [key, value] : table.as_table()) {
      origins.emplace_back(key, value.origin());
      if (!value.is_table()) continue;
      for (const auto& [name, entry] : value.as_table()) origins.emplace_back(join_path(key, name), entry.origin());
    }
    tables.set(kind, table).set("origins", std::move(origins));
  }
  return tables;
}

Data call_data(const Call& call) {
  return {{"path", call.path},     {"parent", call.parent ? Data(*call.parent) : Data()},
          {"inputs", call.inputs}, {"outputs", call.outputs},
          {"begin", call.begin},   {"resting", call.resting},
          {"end", call.end}};
}

}  // namespace

LiveModel::LiveModel(const Host& host, const Job& job, const Data& held)
    : StandingJob(host, job.settings(host)),
      input_(context, held.text("name"), held_state(held)),
      model_(input_.model(input_.family(), read_choices(host.registry(), settings).rules)),
      plan_(input_.plan(model_)) {
  if (model_.family.empty()) input_.note_unknown_type();
  // The framework computes, so what the family's steps cannot is no obstacle.
  model_.unsupported.clear();
}

Data LiveModel::description() const {
  Data::Table tensors;
  for (const PlannedTensor& tensor : plan_.tensors) {
    tensors.emplace_back(tensor.name, Data{{"shape", tensor.shape},
                                           {"spec", to_data(tensor.spec)},
                                           {"stages", tensor.stages},
                                           {"member", to_data(tensor.member)},
                                           {"is_described", !model_.undescribed.contains(tensor.name)}});
  }
  Data::Table modules;
  walk("", *model_.root, [&](const std::string& path, const NodePtr& node) {
    if (const auto* module = node_as<Module>(*node); module != nullptr && !module->kind.empty())
      modules.emplace_back(path, module_data(path, *module));
    return true;
  });
  const Registry& registry = context.registry;
  const bool has_stage_plan = settings["pipeline"].has("plan");
  return {{"settings", has_stage_plan ? context.ask<StagePlanReader>().apply(registry, settings) : settings},
          {"family", plan_.family},
          {"mesh", to_data(plan_.mesh)},
          {"cells", plan_.cells},
          {"ties", Data::Table(plan_.ties.begin(), plan_.ties.end())},
          {"tensors", std::move(tensors)},
          {"modules", std::move(modules)},
          {"live",
           located(registry, plan_.family.empty() ? conventions_in(registry)["live"] : facts_of(*model_.root).live)},
          {"notes", hearing.notes()}};
}

Data LiveModel::traced(const Data& request) const {
  Plan plan = plan_;
  plan.mesh = mesh_from(request.at("mesh"));
  TraceOptions options{.path = request.text("path"), .sequence_parallel = request.flag("sequence_parallel")};
  if (options.path.empty()) {
    options.inputs = shapes_of(made_up_inputs(model_, {}, traced_batch, traced_length));
  } else {
    options.inputs = {{"input", request.at("shape").as_ints(), held_dtype(request.at("dtype"))}};
  }
  std::vector<Call> calls;
  const Program program = trace_calls(context.registry, model_, plan, options, calls);
  Data::List listed;
  for (const Call& call : calls) listed.push_back(call_data(call));
  return {{"program", to_data(program)},
          {"calls", std::move(listed)},
          {"gradients", to_data(gradients_of(context.registry, model_, program, {.of_inputs = true}))}};
}

Data regions_for(const Data& request) {
  const Mesh mesh = mesh_from(request.at("mesh"));
  const Spec spec = spec_from(request.at("spec"));
  const Shape shape = request.at("shape").as_ints();
  if (spec.dims.size() != shape.size())
    throw Error(fmt::format("the spec {} does not fit the shape {}", to_string(spec), bracketed(shape)));
  Data::List regions;
  for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank)
    regions.push_back(to_data(region_of(spec, shape, mesh, rank)));
  return regions;
}

}  // namespace shardwright
