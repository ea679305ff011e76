// Module trees that an embedding program builds in code.
#include <shardwright/host.hpp>
#include <shardwright/planner.hpp>

#include "model/assembler.hpp"
#include "model/cast.hpp"
#include "settings/settings.hpp"

namespace shardwright {

std::shared_ptr<Module> Host::make_module(const std::string& kind, const Data& attributes) const {
  std::vector<std::string> known = registry().get<Layer>(kind).attributes();
  known.emplace_back("names");
  attributes.allow_only(known);
  auto module = Assembler(registry(), {}, DType::f32).build("", kind, attributes, {}, "");
  // Where it goes in the tree will name its tensors.
  walk("", *module, [](const std::string& /*path*/, const NodePtr& node) {
    if (auto* parameter = dynamic_cast<Parameter*>(node.get())) parameter->name.clear();
    return true;
  });
  return module;
}

Plan Host::plan(const std::shared_ptr<Module>& root, const Data& settings) const {
  const Data checked = checked_settings(settings, {}, Options(registry()));
  Model model{root};
  mutate(model, registry(), checked["mutator"]);
  if (const Data& dtype = checked["output"]["dtype"]; !dtype.is_null()) mutate(model, registry(), cast_to(dtype));
  return shardwright::plan(registry(), model, read_mesh(checked), read_choices(registry(), checked));
}

}  // namespace shardwright
