#include "job/release.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "checkpoint/rearranging.hpp"
#include "model/encoded.hpp"
#include "model/facts.hpp"
#include "model/reading.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

void require_same_type(const Registry& registry, const Input& run, const Input& release) {
  const auto inner_type = [&](const Input& one) {
    return model_type_of(registry, language_config(registry, one.config()));
  };
  const Data outer = model_type_of(registry, run.config());
  // A language model may have been trained apart from the towers that it is released with.
  if (outer == model_type_of(registry, release.config()) || outer == inner_type(release)) return;
  const std::string key = config_key(registry, "type");
  throw Error(fmt::format("{} cannot be written like {}", run.label(), release.label()),
              {.cause = fmt::format("its {} is {}, and the release's is {}", key, outer.json(),
                                    model_type_of(registry, release.config()).json()),
               .works = "the release that it was trained from"});
}

/// The logical name of a tensor that is one whole; else empty.
std::string logical_name(const Arrangement& arrangement, const std::string& name) {
  const auto found = std::ranges::find(arrangement, name, &Composite::name);
  return found != arrangement.end() && found->parts.size() == 1 ? found->parts.front().name : "";
}

/// Moves the logical tensors that lie beside the table `from` to where the table `to` is, if `wanted` has them there.
void move_body(Arrangement& own, const std::string& from, const std::string& to, const Arrangement& wanted) {
  std::vector<std::string> old_path = split(from, '.');
  std::vector<std::string> new_path = split(to, '.');
  if (from.empty() || to.empty() || from == to) return;
  while (!old_path.empty() && !new_path.empty() && old_path.back() == new_path.back()) {
    old_path.pop_back();
    new_path.pop_back();
  }
  const std::string old_prefix = old_path.empty() ? "" : join(old_path, ".") + ".";
  const std::string new_prefix = join(new_path, ".");
  std::set<std::string_view> names;
  for (const Composite& tensor : wanted) {
    for (const View& part : tensor.parts) names.insert(part.name);
  }
  for (Composite& tensor : own) {
    for (View& part : tensor.parts) {
      if (!part.name.starts_with(old_prefix) || names.contains(part.name)) continue;
      if (std::string moved = join_path(new_prefix, part.name.substr(old_prefix.size())); names.contains(moved))
        part.name = std::move(moved);
    }
  }
}

}  // namespace

LogicalTensors logical_tensors(const Model& model) {
  LogicalTensors tensors;
  walk("", *model.root, [&](const std::string& /*path*/, const NodePtr& node) {
    if (const auto* parameter = node_as<Parameter>(*node))
      tensors.emplace(parameter->name, std::static_pointer_cast<const Parameter>(node));
    return true;
  });
  return tensors;
}

Release::Release(const Context& context, const Input& run) : context_(context), input_(context, "like") {
  const Registry& registry = context.registry;
  input_.require_weights();
  input_.require_convertible();
  if (input_.is_adapter() || input_.config().is_null()) {
    throw Error(fmt::format("{} is no release", input_.label()),
                {.where = context.settings["like"].origin(),
                 .cause = input_.is_adapter() ? "it is an adapter" : fmt::format("it has no {}", config_name),
                 .works = "a whole model's folder"});
  }
  require_same_type(registry, run, input_);
  model_ = input_.decoded(input_.state(), {});
  tensors_ = logical_tensors(model_);
  dtype_ = config_dtype(registry, language_config(registry, input_.config()));
  weights_.config = input_.config();
  for (const auto& [name, tensor] : tensors_) {
    if (!tensor->encoded || !tensor->encoded->is_for_activations)
      weights_.tensors.push_back({name, tensor->encoded ? dtype_ : tensor->dtype, tensor->shape()});
  }
  vocabulary_ = input_.vocabulary(weights_);
  const Data& conventions = conventions_in(registry);
  tower_words_ = conventions["towers"].as_texts();
  prediction_words_ = conventions["prediction"]["paths"].as_texts();
}

void Release::arrange(StateDict& state) const {
  const auto is_in_place = [&](const StateDict::Tensor& tensor) {
    const auto twin = tensors_.find(tensor.name);
    return twin != tensors_.end() && twin->second->shape() == tensor.shape;
  };
  if (std::ranges::all_of(state.tensors, is_in_place)) return;
  const ModelLibrary& library = context_.ask<ModelLibrary>();
  const Vocabulary tokens = input_.vocabulary(state);
  // The run may have added tokens.
  StateDict pattern = weights_;
  if (const StateDict::Tensor* table = state.find(tokens.table); table != nullptr && !table->shape.empty()) {
    const StateDict::Tensor* released = weights_.find(vocabulary_.table);
    for (StateDict::Tensor& tensor : pattern.tensors) {
      const auto dim = vocabulary_.tensors.find(tensor.name);
      if (released != nullptr && dim != vocabulary_.tensors.end() && tensor.shape[dim->second] == released->shape[0])
        tensor.shape[dim->second] = table->shape.front();
    }
  }
  Arrangement own = library.arrangement(context_.registry, state, Form::as_is);
  const Arrangement wanted = library.arrangement(context_.registry, pattern, Form::as_is);
  move_body(own, logical_name(own, tokens.table), logical_name(wanted, vocabulary_.table), wanted);
  try {
    rearrange(state, own, wanted);
  } catch (const Error& problem) {
    throw Error(fmt::format("the run does not fit {}", input_.label()),
                {.cause = problem.headline(), .works = "the release that it was trained from"});
  }
}

std::pair<std::string, Release::Lack> Release::part_with(const std::string& name) const {
  const FamilyFacts& facts = facts_of(*model_.root);
  for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    const std::string path = name.substr(0, dot);
    if (contains(facts.predictions, path) || ends_like_any(prediction_words_, path))
      return {path, Lack::prediction_layer};
    if (contains(facts.towers, path) || (model_.family.empty() && ends_like_any(tower_words_, path)))
      return {path, Lack::tower};
  }
  return {"", Lack::none};
}

std::map<std::string, Release::Lack> Release::lacked_by(const StateDict& state) const {
  std::set<std::string_view> held;
  for (const StateDict::Tensor& tensor : state.tensors) held.insert(tensor.name);
  const auto holds_below = [&](const std::string& path) {
    const auto first = held.lower_bound(path + ".");
    return first != held.end() && first->starts_with(path + ".");
  };
  const bool has_other_task =
      Reading(context_.registry, {}, state.config).value("predicts_tokens", true) == Data(false);
  std::map<std::string, Lack> lacked;
  for (const auto& [name, tensor] : tensors_) {
    if (held.contains(name)) continue;
    const auto [path, part] = part_with(name);
    if (part != Lack::none && !holds_below(path)) {
      lacked[name] = part;
    } else if (has_other_task && part == Lack::none && name != vocabulary_.table &&
               vocabulary_.tensors.contains(name)) {
      lacked[name] = Lack::replaced_head;
    } else if (tensor->encoded && tensor->encoded->is_for_activations) {
      lacked[name] = Lack::activation_scales;
    } else {
      lacked[name] = ends_like_any(model_.leftovers, name) ? Lack::constant : Lack::none;
    }
  }
  return lacked;
}

std::string reason_for(Release::Lack lack) {
  switch (lack) {
    case Release::Lack::replaced_head:
      return "the release's head, which the run's class does not have";
    case Release::Lack::prediction_layer:
      return "taken from the release, since the run has no prediction layer";
    case Release::Lack::tower:
      return "taken from the release, since the run has nothing of this tower";
    case Release::Lack::activation_scales:
      return "taken from the release, whose activations were calibrated";
    default:
      return "taken from the release, since the model does not read it";
  }
}

}  // namespace shardwright
