// propagate: an op's sharding rule, asked in terms of `dims_mapping` (docs/rules.md).
#include <fmt/format.h>

#include <shardwright/op.hpp>

#include "base/parse.hpp"
#include "checkpoint/safetensors.hpp"
#include "commands/commands.hpp"
#include "registry/blame.hpp"

namespace shardwright {
namespace {

constexpr std::array<std::string_view, 3> reduction_names{"sum", "avg", "max"};
constexpr std::array<std::string_view, 3> direction_names{"forward", "reverse", "grad"};

template <class Enum>
Enum named(const std::array<std::string_view, 3>& names, const std::string& name) {
  const auto* found = std::ranges::find(names, name);
  if (found == names.end())
    throw Error(fmt::format("`{}` is none of {}, {} and {}", name, names[0], names[1], names[2]));
  return static_cast<Enum>(found - names.begin());
}

/// Axes are named by their numbers.
std::vector<Operand> operands_from(const Data& tensors, const Mesh& mesh) {
  const auto axis = [&](std::int64_t number) {
    if (!mesh.has(std::to_string(number))) throw Error(fmt::format("the mesh has no axis {}", number));
    return std::to_string(number);
  };
  std::vector<Operand> operands;
  for (const Data& tensor : tensors.as_list()) {
    Spec spec{.dims = {}, .reduction = named<Reduction>(reduction_names, tensor.text("partial_kind", "sum"))};
    for (const std::int64_t number : tensor.at("dims_mapping").as_ints())
      spec.dims.push_back(number == -1 ? std::vector<Cut>{} : std::vector<Cut>{{{axis(number)}}});
    for (const std::int64_t number : tensor["partial"].as_ints()) spec.partial.push_back(axis(number));
    operands.push_back({safetensors::shape_from(tensor.at("shape")), std::move(spec)});
  }
  return operands;
}

Data mappings_of(const std::vector<Operand>& operands) {
  Data::List tensors;
  for (const Operand& operand : operands) {
    Shape mapping;
    Shape partial;
    for (const auto& cuts : operand.spec.dims) {
      if (cuts.size() > 1 || (!cuts.empty() && (cuts[0].axes.size() != 1 || cuts[0].grain != Grain{}))) {
        throw Error(fmt::format("dims_mapping cannot express the spec {}", to_string(operand.spec)));
      }
      mapping.push_back(cuts.empty() ? -1 : std::stoll(cuts[0].axes[0]));
    }
    for (const std::string& axis : operand.spec.partial) partial.push_back(std::stoll(axis));
    tensors.push_back({{"dims_mapping", mapping}, {"partial", partial}});
    if (operand.spec.reduction != Reduction::sum)
      tensors.back().set("partial_kind", reduction_names.at(static_cast<std::size_t>(operand.spec.reduction)));
  }
  return tensors;
}

Data answer(const Registry& registry, const Data& question) {
  question.allow_only({"rule", "direction", "mesh", "attrs", "inputs", "outputs"});
  std::vector<Axis> axes;
  for (const std::int64_t size : question.at("mesh").as_ints()) axes.push_back({std::to_string(axes.size()), size});
  const Mesh mesh(std::move(axes));
  const Request request{named<Direction>(direction_names, question.text("direction", "forward")), mesh,
                        question["attrs"], operands_from(question["inputs"], mesh),
                        operands_from(question["outputs"], mesh)};
  const Inference inference =
      call_plugin<Op>(registry, question.at("rule").as_text(), [&](const Op& op) { return op.infer(request); });
  return {{"inputs", mappings_of(inference.inputs)}, {"outputs", mappings_of(inference.outputs)}};
}

/// A bad request gets an answer too, so that the others are not lost.
Data reply_to(const Registry& registry, const std::function<Data()>& question) {
  try {
    return answer(registry, question());
  } catch (const std::exception& problem) {
    return {{"error", problem.what()}};
  }
}

}  // namespace

Result propagate_command(const Context& context) {
  if (context.settings.has("requests")) {
    Data::List answers;
    for (const Data& request : context.settings["requests"].as_list())
      answers.push_back(reply_to(context.registry, [&] { return request; }));
    Result result{.data = {{"answers", answers}}};
    for (const Data& one : answers) result.text += one.json() + "\n";
    return result;
  }
  const Callbacks& callbacks = context.work.callbacks();
  if (!callbacks.read_line || !callbacks.write_line) throw Error("`propagate` has nowhere to read its requests from");
  for (std::string line; callbacks.read_line(line);) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    callbacks.write_line(reply_to(context.registry, [&] { return parse_json(line, "the request"); }).json());
  }
  context.work.advance(0);
  return {};
}

}  // namespace shardwright
