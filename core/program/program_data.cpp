// A program as Data (docs/programs.md).
#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/program.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>

#include "program/soundness.hpp"

namespace shardwright {
namespace {

using Kind = Instruction::Kind;
using Names = std::vector<std::string>;

constexpr std::int64_t program_version = 1;

// In the order of their enums.
Names kind_names() {
  return {"input", "constant", "load", "op", "collective", "read_state", "write_state", "remember", "probe"};
}
Names reduction_names() { return {"sum", "avg", "max"}; }
Names collective_names() {
  Names names;
  for (int c = 0; c <= static_cast<int>(Collective::copy); ++c) names.emplace_back(name_of(static_cast<Collective>(c)));
  return names;
}

template <class Enum>
Enum one_of(const Names& names, const Data& name) {
  const auto found = std::ranges::find(names, name.as_text());
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  throw Error(fmt::format("a program has no `{}`", name.as_text()),
              {.where = name.origin(), .works = suggest(name.as_text(), names)});
}

template <class Number>
std::vector<Number> counts_from(const Data& list) {
  std::vector<Number> numbers;
  for (const Data& number : list.as_list()) numbers.push_back(static_cast<Number>(number.as_count(0)));
  return numbers;
}

Data tensor_data(const Shape& shape, DType dtype, const Spec& spec) {
  Data data{{"shape", shape}, {"dtype", name_of(dtype)}, {"spec", to_data(spec)}};
  if (!spec.partial.empty()) data.set("partial", spec.partial);
  if (spec.reduction != Reduction::sum)
    data.set("reduction", reduction_names()[static_cast<std::size_t>(spec.reduction)]);
  return data;
}

Data type_data(const ValueType& type) {
  Data data = tensor_data(type.shape, type.dtype, type.spec);
  if (type.stage != 0) data.set("stage", type.stage);
  return data;
}

/// `more` are the keys that it may have besides a tensor's.
ValueType type_from(const Data& data, Names more) {
  more.insert(more.end(), {"shape", "dtype", "spec", "partial", "reduction"});
  data.allow_only(more);
  const std::optional<DType> dtype = parse_dtype(data.at("dtype").as_text());
  if (!dtype) throw Error(fmt::format("there is no dtype `{}`", data.text("dtype")), {.where = data["dtype"].origin()});
  ValueType type{counts_from<std::int64_t>(data.at("shape")), *dtype, spec_from(data.at("spec"))};
  type.spec.partial = data["partial"].as_texts();
  if (data.has("reduction")) type.spec.reduction = one_of<Reduction>(reduction_names(), data["reduction"]);
  if (data.has("stage")) type.stage = data["stage"].as_count(0);
  return type;
}

Data instruction_data(const Instruction& one) {
  Data data{{"kind", kind_names()[static_cast<std::size_t>(one.kind)]}, {"path", one.path}};
  if (!one.inputs.empty()) data.set("inputs", one.inputs);
  if (!one.outputs.empty()) data.set("outputs", one.outputs);
  if (!one.name.empty()) data.set("name", one.name);
  if (!one.attributes.is_null()) data.set("attributes", one.attributes);
  if (one.kind != Kind::collective) return data;
  data.set("collective", name_of(one.collective));
  data.set("axes", one.axes);
  if (one.is_between_modules) data.set("is_between_modules", true);
  return data;
}

Instruction instruction_from(const Data& data) {
  data.allow_only(
      {"kind", "path", "inputs", "outputs", "name", "attributes", "collective", "axes", "is_between_modules"});
  Instruction one{.kind = one_of<Kind>(kind_names(), data.at("kind")),
                  .path = data.text("path"),
                  .inputs = counts_from<std::size_t>(data["inputs"]),
                  .outputs = counts_from<std::size_t>(data["outputs"]),
                  .name = data.text("name"),
                  .attributes = data["attributes"],
                  .axes = data["axes"].as_texts(),
                  .is_between_modules = data.flag("is_between_modules")};
  if (one.kind == Kind::collective) one.collective = one_of<Collective>(collective_names(), data.at("collective"));
  return one;
}

}  // namespace

Data to_data(const Program& program) {
  Data::Table mesh;
  Data::Table weights;
  Data::Table states;
  Data::List values;
  Data::List instructions;
  for (const Axis& axis : program.mesh.axes()) mesh.emplace_back(axis.name, axis.size);
  for (const auto& [name, weight] : program.weights) {
    Data& data = weights.emplace_back(name, tensor_data(weight.shape, weight.dtype, weight.spec)).second;
    if (!weight.members.empty()) data.set("members", weight.members);
  }
  for (const auto& [name, state] : program.states)
    states.emplace_back(name, type_data(state.type)).second.set("is_cache", state.is_cache);
  for (const ValueType& type : program.values) values.push_back(type_data(type));
  for (const Instruction& one : program.instructions) instructions.push_back(instruction_data(one));
  return {{"version", program_version},
          {"mesh", std::move(mesh)},
          {"weights", std::move(weights)},
          {"states", std::move(states)},
          {"values", std::move(values)},
          {"instructions", std::move(instructions)},
          {"outputs", Data::Table(program.outputs.begin(), program.outputs.end())}};
}

Program program_from(const Registry& registry, const Data& data) {
  if (const std::int64_t version = data.at("version").as_int(); version != program_version) {
    throw Error(
        fmt::format("the program is of version {}, and this release reads version {}", version, program_version),
        {.where = data["version"].origin(), .works = "tracing it again"});
  }
  data.allow_only({"version", "mesh", "weights", "states", "values", "instructions", "outputs"});
  Program program{.mesh = mesh_from(data.at("mesh"))};
  for (const auto& [name, weight] : data["weights"].as_table()) {
    ValueType type = type_from(weight, {"members"});
    program.weights[name] = {type.dtype, std::move(type.shape), std::move(type.spec), weight["members"].as_texts()};
  }
  for (const auto& [name, state] : data["states"].as_table())
    program.states[name] = {type_from(state, {"stage", "is_cache"}), state.flag("is_cache")};
  for (const Data& value : data.at("values").as_list()) program.values.push_back(type_from(value, {"stage"}));
  for (const Data& one : data.at("instructions").as_list()) program.instructions.push_back(instruction_from(one));
  for (const auto& [name, value] : data.at("outputs").as_table()) program.outputs.emplace_back(name, value.as_count(0));
  require_valid(registry, program);
  return program;
}

}  // namespace shardwright
