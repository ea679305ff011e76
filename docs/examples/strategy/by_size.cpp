// A strategy: a layer is cut if each rank's share is worth the collectives, and is otherwise replicated.
#include <shardwright/plugin.hpp>
#include <shardwright/strategy.hpp>

using namespace shardwright;

std::int64_t elements_in(const Module& layer) {
  std::int64_t elements = 0;
  walk("", layer, [&](const std::string& /*path*/, const NodePtr& node) {
    if (const auto* parameter = dynamic_cast<const Parameter*>(node.get())) elements += count(parameter->shape());
    return true;
  });
  return elements;
}

struct BySize final : Strategy {
  std::vector<std::string> options() const override { return {"least_share"}; }

  Modes choose(const Registry& registry, const Model& model, const Mesh& mesh, const Choices& choices) const override {
    const std::int64_t least_share = choices.strategy_options.integer("least_share", 1'000'000);
    Modes modes;
    walk("", *model.root, [&](const std::string& path, const NodePtr& node) {
      const auto* layer = dynamic_cast<const Module*>(node.get());
      if (layer == nullptr || layer->kind.empty()) return true;
      const Patterns& table = registry.patterns(layer->kind);
      std::string mode = layer->attributes.text("mode", table.default_mode("tp1d"));
      for (const std::string& other : table.modes("tp1d")) mode = mode == "replicate" ? other : mode;
      modes[path] = {.mode = elements_in(*layer) / mesh.size("tp") < least_share ? "replicate" : mode};
      return false;  // Its parts follow its mode.
    });
    return modes;
  }
};

SHARDWRIGHT_PLUGIN("by_size", registry) { registry.add<BySize>("by_size"); }
