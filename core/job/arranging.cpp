#include "job/arranging.hpp"

#include <unordered_map>

#include "checkpoint/rearranging.hpp"
#include "model/encoded.hpp"
#include "model/tree.hpp"

namespace shardwright {

void arrange(const Context& context, StateDict& state, Form form) {
  const ModelLibrary& library = context.ask<ModelLibrary>();
  const Arrangement wanted = library.arrangement(context.registry, state, form);
  const char* why = form == Form::in_memory ? "named and grouped as its library holds it in memory"
                    : form == Form::saved   ? "named and grouped as its library saves it"
                                            : "named as its library saves it, with the experts one by one";
  for (std::string& name : rearrange(state, library.arrangement(context.registry, state, Form::as_is), wanted))
    state.account.change(std::move(name), why);
}

void locate_in_memory(const Context& context, const Data& config, Module& root) {
  StateDict state;
  state.config = config;
  std::unordered_map<std::string_view, Parameter*> parameters;
  for_each_node<Parameter>(root, [&](Parameter& parameter) {
    const bool is_weight = !parameter.encoded || !parameter.encoded->is_for_activations;
    // An adapter does not mind the dtypes, which quantising or folding may have left mixed.
    if (is_weight && parameters.emplace(parameter.name, &parameter).second)
      state.tensors.push_back({parameter.name, DType::f32, parameter.shape()});
  });
  const ModelLibrary& library = context.ask<ModelLibrary>();
  const Arrangement held = library.arrangement(context.registry, state, Form::in_memory);
  std::unordered_map<std::string_view, std::pair<const Composite*, const View*>> places;
  for (const Composite& tensor : held) {
    for (const View& part : tensor.parts) places[part.name] = {&tensor, &part};
  }
  for (const Composite& tensor : library.arrangement(context.registry, state, Form::as_is)) {
    InMemory found;
    for (const View& part : tensor.parts) {
      const auto& [holder, view] = places.at(part.name);
      found.parts.push_back({part, *view, holder->name, holder->shape});
    }
    if (found.parts.size() > 1 || found.parts.front().name != tensor.name || tensor.parts.front().name != tensor.name)
      parameters.at(tensor.name)->in_memory = std::make_shared<const InMemory>(std::move(found));
  }
}

}  // namespace shardwright
