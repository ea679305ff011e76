#include "job/sides.hpp"

#include <set>
#include <shardwright/config.hpp>

#include "checkpoint/namings/view.hpp"
#include "checkpoint/native/native.hpp"
#include "job/arranging.hpp"
#include "job/output_naming.hpp"
#include "job/storing.hpp"
#include "plan/planner.hpp"
#include "transfer/patches.hpp"

namespace shardwright {
namespace {

/// The state's tensors in a form, each with a source that says what it is made of.
std::vector<StateDict::Tensor> logical_tensors(const Context& context, const StateDict& state, Form form) {
  std::vector<StateDict::Tensor> tensors;
  for (const Composite& tensor : context.ask<ModelLibrary>().arrangement(context.registry, state, form)) {
    std::vector<std::shared_ptr<const Source>> parts;
    parts.reserve(tensor.parts.size());
    for (const View& part : tensor.parts) parts.push_back(logical_source(part.name));
    tensors.push_back({tensor.name, tensor.dtype, tensor.shape, source_from(tensor, tensor.dtype, parts)});
  }
  return tensors;
}

void give_patches(const std::vector<StateDict::Tensor>& made, TransferSide& side) {
  std::map<std::string_view, const Source*> sources;
  for (const StateDict::Tensor& tensor : made) sources[tensor.name] = tensor.source.get();
  for (TransferSide::Tensor& tensor : side.tensors) {
    Patches patches = patches_of(sources[tensor.name], tensor.shape);
    if (!patches) {
      tensor.content = TransferSide::Content::computed;
    } else if (patches->empty()) {
      tensor.content = TransferSide::Content::constant;
    } else if (*patches != std::vector{whole_patch(tensor.name, tensor.shape)}) {
      tensor.patches = std::move(*patches);
    }
  }
}

/// Adds the ties that the library makes in memory, and all ties once more under their logical names.
void complete_ties(const Context& context, const Input& input, StateDict state,
                   std::map<std::string, std::string>& ties) {
  // A copy is known by its source.
  std::map<const Source*, std::string> firsts;
  for (StateDict::Tensor& tensor : state.tensors) {
    tensor.source = logical_source(tensor.name);
    firsts[tensor.source.get()] = tensor.name;
  }
  for (const auto& [name, first] : ties) {
    const StateDict::Tensor* original = state.find(first);
    if (original != nullptr && state.find(name) == nullptr)
      state.tensors.push_back({name, original->dtype, original->shape, original->source});
  }
  context.ask<ModelLibrary>().settle_copies(input, Form::in_memory, state);
  std::map<std::string, std::string> logical;
  for (const Composite& tensor : context.ask<ModelLibrary>().arrangement(context.registry, state, Form::as_is))
    logical[tensor.name] = tensor.parts.front().name;
  for (const StateDict::Tensor& tensor : state.tensors) {
    const std::string& first = firsts.at(tensor.source.get());
    if (first == tensor.name) continue;
    ties[tensor.name] = first;
    ties[logical[tensor.name]] = logical[first];
  }
}

StateDict all_tensors_of(const TransferSide& side) {
  StateDict state;
  state.config = side.config;
  for (const TransferSide::Tensor& tensor : side.tensors)
    state.tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
  return state;
}

TransferSide named_side(const Context& context, const Input& input, const std::string& format, const Model& model,
                        StateDict state) {
  std::map<std::string, std::string> ties;
  complete_ties(context, input, state, ties);
  const Form form = form_to_write(context, input, format);
  if (form == Form::in_memory) context.ask<ModelLibrary>().settle_copies(input, form, state);
  state.tensors = logical_tensors(context, state, form);
  const Data config = state.config;
  const Mesh mesh = read_mesh(context.settings);
  Plan cut = apply_naming(context, input, format, model, mesh.stored(), state).first;
  // Replicas have no files of their own, but they need their weights.
  cut.mesh = mesh;
  TransferSide side = side_of(cut);
  give_patches(state.tensors, side);
  side.ties = std::move(ties);
  side.config = config;
  return side;
}

}  // namespace

StateDict state_of(const TransferSide& side) {
  StateDict state = all_tensors_of(side);
  std::set<std::string> copies;
  for (const auto& [name, first] : side.ties) {
    if (state.find(first) != nullptr) copies.insert(name);
  }
  std::erase_if(state.tensors, [&](const StateDict::Tensor& tensor) { return copies.contains(tensor.name); });
  return state;
}

TransferSide with_patches(const Context& context, const Input& input, TransferSide side) {
  give_patches(logical_tensors(context, all_tensors_of(side), Form::as_is), side);
  complete_ties(context, input, state_of(side), side.ties);
  return side;
}

TransferSide planned_side(const Context& context, const Input& input, const Plan& plan, const StateDict& state) {
  TransferSide side = side_of(plan);
  side.config = state.config;
  if (!input.checkpoint().tensors.empty() && !state.config.is_null() && is_tied(context.registry, state.config)) {
    const Vocabulary tokens = input.vocabulary(state);
    if (!tokens.head.empty() && !tokens.table.empty() && tokens.head != tokens.table)
      side.ties[tokens.head] = tokens.table;
  }
  return with_patches(context, input, std::move(side));
}

TransferSide side_to_write(const Context& context, Input& input) {
  const std::string format = context.settings["output"].text("format", native_format);
  const bool has_naming = !output_naming(context, input, format).empty();
  Conversion conversion;
  if (!input.checkpoint().tensors.empty()) {
    conversion = conversion_to(context, input, format, true);
  } else {
    conversion.model = has_naming && !input.state().tensors.empty() ? input.whole() : input.model();
    conversion.state.tensors = stored_tensors(conversion.model);
    conversion.state.config = input.config();
  }
  if (has_naming) return named_side(context, input, format, conversion.model, std::move(conversion.state));
  return planned_side(context, input, input.plan(conversion.model, conversion.firsts), conversion.state);
}

}  // namespace shardwright
