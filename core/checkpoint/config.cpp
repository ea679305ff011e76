// What the families, conventions and encodings make of a state dict's config.
#include <algorithm>
#include <shardwright/config.hpp>
#include <shardwright/error.hpp>

#include "checkpoint/alike_stacks.hpp"
#include "checkpoint/tensors.hpp"
#include "model/encoder.hpp"
#include "model/family.hpp"
#include "model/reading.hpp"
#include "model/tree.hpp"

namespace shardwright {

std::vector<std::string> family_names(const Registry& registry) { return registry.names<Family>(); }

std::vector<std::string> names_in_family(const Registry& registry, const std::string& family, const Data& config) {
  std::vector<std::string> names;
  try {
    if (family.empty() || config.is_null()) return names;
    const Data language = language_config(registry, config);
    // The family knows only the language model, and not where in the larger one that lies.
    if (language.has(nested_key)) return names;
    walk("", *registry.get<Family>(family).sketch(registry, language).root,
         [&](const std::string& path, const NodePtr& node) {
           if (node_as<Parameter>(*node) != nullptr) names.push_back(path);
           return true;
         });
  } catch (const Error&) {
    names.clear();
  }
  return names;
}

Data outline_of(const Registry& registry, const std::string& family, const Data& config) {
  if (family.empty()) return {};
  try {
    const Model model = registry.get<Family>(family).sketch(registry, language_config(registry, config));
    Data::Table parts{{"", model.root->attributes}, {"unsupported", Data{{"unsupported", model.unsupported}}}};
    walk("", *model.root, [&](const std::string& path, const NodePtr& node) {
      if (const auto* module = node_as<Module>(*node))
        parts.emplace_back(path + " " + module->kind, module->attributes);
      if (const auto* parameter = node_as<Parameter>(*node))
        parts.emplace_back(path, Data{{"shape", parameter->shape()}});
      return true;
    });
    return parts;
  } catch (const Error&) {
    return {};
  }
}

bool says_quantised(const Registry& registry, const Data& config) {
  const std::string key = config_key(registry, "quantisation");
  return std::ranges::any_of(config.as_table(), [&](const Data::Entry& entry) {
    return entry.second.is_table() && (entry.first == key || entry.second.has(key));
  });
}

std::string packed_tensor_in(const Registry& registry, const StateDict& state) {
  return packed_tensor_in(registry, parameters_of(abridged(state, alike_stacks(state))));
}

}  // namespace shardwright
