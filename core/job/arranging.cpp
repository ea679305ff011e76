#include "job/arranging.hpp"

#include <unordered_map>

#include "checkpoint/namings/naming.hpp"
#include "checkpoint/native/native.hpp"
#include "checkpoint/rearranging.hpp"
#include "job/output_naming.hpp"
#include "model/encoded.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

/// By logical name, the tensor that holds each part, and where.
using Places = std::unordered_map<std::string_view, std::pair<const Composite*, const View*>>;

Places places_in(const Arrangement& arrangement) {
  Places places;
  for (const Composite& tensor : arrangement) {
    for (const View& part : tensor.parts) places[part.name] = {&tensor, &part};
  }
  return places;
}

Form form_of_naming(const Context& context, const Input& input, const Data& naming) {
  const Convention convention(context.registry, naming, {.config = input.state().config, .writing = true});
  const Data form = convention.compute(convention["arrangement"]);
  if (form.is_null() || form == Data("saved")) return Form::saved;
  if (form == Data("one_by_one")) return Form::one_by_one;
  if (form == Data("in_memory")) return Form::in_memory;
  if (form == Data("as_is")) return Form::as_is;
  throw Error("unknown arrangement " + form.json(),
              {.where = convention["arrangement"].origin(), .works = "'saved', 'one_by_one', 'in_memory' or 'as_is'"});
}

bool have_same_tensors(const StateDict& a, const StateDict& b) {
  std::unordered_map<std::string_view, const Shape*> shapes;
  for (const StateDict::Tensor& tensor : b.tensors) shapes[tensor.name] = &tensor.shape;
  return std::ranges::all_of(a.tensors, [&](const StateDict::Tensor& tensor) {
    const auto twin = shapes.find(tensor.name);
    return twin != shapes.end() && *twin->second == tensor.shape;
  });
}

/// What `own` can make of one tensor of a pattern. A whole tensor only takes the name, whatever its shape.
std::optional<Composite> feasible(const Composite& wanted, const Places& own) {
  const Composite* first = nullptr;
  for (const View& part : wanted.parts) {
    const auto found = own.find(part.name);
    if (found == own.end()) return std::nullopt;
    const auto [holder, view] = found->second;
    if (wanted.parts.size() == 1 && holder->parts.size() == 1)
      return Composite{wanted.name, holder->dtype, holder->shape, holder->parts};
    if (first == nullptr) first = holder;
    if (holder->dtype != first->dtype || view->logical_shape() != part.logical_shape()) return std::nullopt;
  }
  return wanted;
}

/// Adds, each by itself, the parts that would be lost when their holders go.
void add_spare_parts(const Arrangement& own, Arrangement& wanted) {
  const Places placed = places_in(wanted);
  const auto is_placed = [&](const View& part) { return placed.contains(part.name); };
  Arrangement spare;
  for (const Composite& holder : own) {
    if (std::ranges::none_of(holder.parts, is_placed) || std::ranges::all_of(holder.parts, is_placed)) continue;
    std::erase_if(spare.emplace_back(holder).parts, is_placed);
  }
  std::ranges::move(parts_of(spare), std::back_inserter(wanted));
}

/// The last two words: a layer and its tensor.
std::string_view layer_end(std::string_view name) {
  return name.substr(name.substr(0, name.rfind('.')).rfind('.') + 1);
}

}  // namespace

Form form_to_write(const Context& context, const Input& input, const std::string& format) {
  const Translation& translation = input.translation();
  const bool has_stored_names =
      context.settings["names"] == Data(stored_names) || (translation.renames && !translation.is_applied);
  if (has_stored_names || input.is_adapter() || input.is_live()) return Form::as_is;
  if (const Data& chosen = context.settings["output"]["names"]; !chosen.is_null())
    return form_of_naming(context, input, chosen);
  if (const std::string naming = output_naming(context, input, format); !naming.empty()) {
    // A run that is resumed under its library's names keeps those that it has.
    const bool is_resumed = naming == translation.naming && !translation.renames;
    return is_resumed ? Form::as_is : form_of_naming(context, input, naming);
  }
  // So does training state, which may list the names. Its split is a trainer's checkpoint still.
  const bool is_trainers = input.checkpoint().provenance || input.has_training_state();
  const bool is_for_trainer = format == native_format
                                  ? std::ranges::any_of(input.state().tensors, &StateDict::Tensor::is_training_state) &&
                                        keeps_training_state(context, format)
                                  : format != context.ask<ModelLibrary>().format();
  return is_trainers && !is_for_trainer ? Form::saved : Form::as_is;
}

void arrange(const Context& context, StateDict& state, Form form) {
  if (form == Form::as_is) return;
  const ModelLibrary& library = context.ask<ModelLibrary>();
  const auto rearranged = [&](StateDict& one) {
    const Arrangement wanted = library.arrangement(context.registry, one, form);
    return rearrange(one, library.arrangement(context.registry, one, Form::as_is), wanted);
  };
  if (const auto stacks = alike_stacks(state); !stacks.empty()) {
    // Most runs are in that form already, and one member of each stack shows it.
    StateDict firsts = abridged(state, stacks);
    if (rearranged(firsts).empty()) return;
  }
  const char* why = form == Form::in_memory ? "named and grouped as its library holds it in memory"
                    : form == Form::saved   ? "named and grouped as its library saves it"
                                            : "named as its library saves it, with the experts one by one";
  for (std::string& name : rearranged(state)) state.account.change(std::move(name), why);
}

bool undo_unstacking(const Context& context, StateDict& state) {
  const ModelLibrary& library = context.ask<ModelLibrary>();
  const Arrangement held = library.arrangement(context.registry, state, Form::in_memory);
  const Arrangement saved = library.arrangement(context.registry, state, Form::saved);
  const Places in_memory = places_in(held);
  const Places in_files = places_in(saved);
  const auto is_stray = [&](const Composite& tensor) {
    const View& part = tensor.parts.front();
    return part.place.empty() && !in_memory.at(part.name).second->place.empty() &&
           layer_end(in_files.at(part.name).first->name) != layer_end(tensor.name);
  };
  if (std::ranges::none_of(library.arrangement(context.registry, state, Form::as_is), is_stray)) return false;
  arrange(context, state, Form::saved);
  return true;
}

std::map<std::string, std::string> arrange_like(const Context& context, StateDict& state, const StateDict& pattern) {
  if (have_same_tensors(state, pattern)) return {};
  const auto arrangement = [&](const StateDict& one, const StateDict& other) {
    const ModelLibrary& library = context.ask<ModelLibrary>();
    if (!one.config.is_null()) return library.arrangement(context.registry, one, Form::as_is);
    return library.arrangement(context.registry, {one.tensors, other.config, {}, {}, {}}, Form::as_is);
  };
  const Arrangement own = arrangement(state, pattern);
  const Places places = places_in(own);
  std::unordered_map<std::string_view, const Composite*> by_name;
  for (const Composite& tensor : own) by_name[tensor.name] = &tensor;
  Arrangement wanted;
  for (const Composite& tensor : arrangement(pattern, state)) {
    std::optional<Composite> made = feasible(tensor, places);
    // Under configs that disagree, one name may mean two things. Those are compared as they are.
    const auto namesake = by_name.find(tensor.name);
    if (made && (namesake == by_name.end() || namesake->second == places.at(made->parts.front().name).first))
      wanted.push_back(std::move(*made));
  }
  add_spare_parts(own, wanted);
  std::map<std::string, std::string> origins;
  for (const Composite& tensor : wanted) origins[tensor.name] = places.at(tensor.parts.front().name).first->name;
  rearrange(state, own, wanted);
  return origins;
}

void Input::arrange(Form form) {
  if (form == Form::as_is) return;
  // State that the output goes without need not be able to follow its parameter.
  if (const Data& format = settings()["output"]["format"];
      format.is_null() || !keeps_training_state(context_, format.as_text())) {
    for (StateDict::Tensor& tensor : state_.tensors) tensor.owner.reset();
  }
  context_.ask<ModelLibrary>().settle_copies(*this, form, state_);
  shardwright::arrange(context_, state_, form);
}

void Input::arrange_like(const Input& other) {
  if (is_adapter() || other.is_adapter()) return;
  std::erase_if(state_.tensors, [](const StateDict::Tensor& tensor) { return tensor.is_training_state; });
  // Scales that the other lacks must stay with their weights.
  if (packed_tensor_in(registry(), state_).empty() == packed_tensor_in(registry(), other.state_).empty()) {
    shardwright::arrange_like(context_, state_, other.state_);
  } else {
    arrange(form_to_write(context_, *this, context_.ask<ModelLibrary>().format()));
  }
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
  const Places places = places_in(held);
  std::unordered_map<std::string, std::string> saved_names;
  for (const Composite& tensor : library.arrangement(context.registry, state, Form::one_by_one)) {
    if (tensor.parts.size() == 1) saved_names[tensor.parts.front().name] = tensor.name;
  }
  for (const Composite& tensor : library.arrangement(context.registry, state, Form::as_is)) {
    InMemory found;
    for (const View& part : tensor.parts) {
      const auto& [holder, view] = places.at(part.name);
      found.parts.push_back({part, *view, holder->name, holder->shape, saved_names[part.name]});
    }
    if (found.parts.size() > 1 || found.parts.front().name != tensor.name ||
        found.parts.front().saved_name != tensor.name)
      parameters.at(tensor.name)->in_memory = std::make_shared<const InMemory>(std::move(found));
  }
}

}  // namespace shardwright
