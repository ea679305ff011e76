// Module trees that an embedding program builds in code.
#include <shardwright/host.hpp>

#include "model/tree.hpp"
#include "plan/planner.hpp"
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
  Model model{.root = root, .family = {}, .undescribed = {}};
  // The tree may have been planned before.
  walk("", *root, [](const std::string& /*path*/, const NodePtr& node) {
    if (auto* parameter = dynamic_cast<Parameter*>(node.get())) {
      parameter->spec = {};
      parameter->member = {};
    }
    return true;
  });
  run_mutators(model, registry(), checked);
  return make_plan(model, registry(), checked, read_choices(checked, registry()), nullptr).plan;
}

}  // namespace shardwright
