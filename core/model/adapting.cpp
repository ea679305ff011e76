#include "model/adapting.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "model/encoded.hpp"
#include "model/reading.hpp"
#include "model/tree.hpp"
#include "registry/blame.hpp"

namespace shardwright {
namespace {

/// A module whose weight was decoded with a scale of its inputs folded in, and the children that it had.
struct ScaledInput {
  std::string path;
  const Branch* module;
  std::vector<Branch::Child> children;

  bool is_changed() const {
    return !std::ranges::equal(children, module->children(), {}, &Branch::Child::node, &Branch::Child::node);
  }
};

std::vector<ScaledInput> scaled_inputs_in(const Module& root) {
  const auto is_scaled = [](const Branch::Child& child) {
    const auto* weight = node_as<Parameter>(*child.node);
    const auto* encoded = weight != nullptr ? dynamic_cast<const Encoded*>(weight->source.get()) : nullptr;
    return encoded != nullptr && encoded->packing->includes_input_scale;
  };
  std::vector<ScaledInput> found;
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    if (const auto* module = node_as<Module>(*node);
        module != nullptr && std::ranges::any_of(module->children(), is_scaled))
      found.push_back({path, module, module->children()});
    return true;
  });
  return found;
}

}  // namespace

void add_implied_head(Module& root, const Registry& registry, const Data& config, const std::string& table,
                      const StoredParameters& tensors) {
  const Data head = Reading(registry, {}, config).value("implied_head", true);
  const auto shared = root.find_as<Parameter>(table);
  if (!head.is_text() || !shared || root.find(head.as_text())) return;
  const auto is_adapted = [&](const std::string& weight) {
    const std::vector<std::string> path = split(weight, '.');
    return path.size() > 1 && std::ranges::any_of(tensors, [&](const auto& tensor) {
             return contains(split(tensor.first, '.'), path[path.size() - 2]);
           });
  };
  if (is_adapted(table) || is_adapted(head.as_text())) insert(root, head.as_text(), shared);
}

void adapt(const std::shared_ptr<Module>& root, const Registry& registry, const Data& config,
           const std::string& kind_key, const Adapter::Tensors& tensors, bool folds,
           const std::vector<std::string>& allowed_keys) {
  const std::string type = lower(config.at(kind_key).as_text());
  registry.get<Adapter>(type, config[kind_key].origin());
  const auto known = call_plugin<Adapter>(registry, type, [](const Adapter& kind) { return kind.known_keys(); });
  const Data understood = known ? known->without(config, allowed_keys) : config;
  if (known) known->require(understood);

  const std::vector<ScaledInput> scaled = scaled_inputs_in(*root);
  call_plugin<Adapter>(registry, type, [&](const Adapter& kind) {
    return (folds ? kind.fold(understood, tensors) : kind.attach(understood, tensors))->apply("", root);
  });
  if (const auto changed = std::ranges::find_if(scaled, &ScaledInput::is_changed); changed != scaled.end()) {
    throw Error(
        fmt::format("an adapter on {} is not implemented", changed->path),
        {.cause = "the quantised base scales that module's input, which the adapter would have to take scaled too"});
  }
}

}  // namespace shardwright
