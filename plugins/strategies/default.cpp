// The strategy of a job that names none. A module takes the mode that its family gives it, else the one that the layer
// above it does, else its kind's default. The mesh plays no part.
#include <shardwright/plugin.hpp>
#include <shardwright/strategy.hpp>
#include <unordered_set>

namespace {
using namespace shardwright;

using Nodes = std::unordered_set<const Node*>;

/// Adds the children that every mode of the layer gives a mode.
void add_placed(const Module& layer, const Patterns& table, Nodes& placed) {
  for (const auto& [role, declared] : layer.roles) {
    if (!declared.like.empty()) placed.insert(layer.find(declared.path).get());
  }
  for (const std::string& role : table.parameters()) {
    const auto declared = layer.roles.find(role);
    if (declared == layer.roles.end()) continue;
    if (declared->second.dims.empty()) placed.insert(layer.find(declared->second.path).get());
    for (std::int64_t i = 0; i < declared->second.copies; ++i) placed.insert(layer.find(std::to_string(i)).get());
  }
}

class Default final : public Strategy {
 public:
  Modes choose(const Registry& registry, const Model& model, const Mesh& /*mesh*/,
               const Choices& /*choices*/) const override {
    Modes modes;
    Nodes placed;
    const auto visit = [&](const std::string& path, const NodePtr& node) {
      const auto* layer = dynamic_cast<const Module*>(node.get());
      if (layer == nullptr || layer->kind.empty()) return true;
      const bool is_placed = placed.erase(layer) > 0;
      if (const Data& mode = layer->attributes["mode"]; !mode.is_null()) {
        modes[path] = {.mode = mode.as_text(), .where = mode.origin()};
      } else if (!is_placed) {
        modes[path] = {};
      }
      add_placed(*layer, registry.patterns(layer->kind), placed);
      return true;
    };
    visit("", model.root);
    walk("", *model.root, visit);
    return modes;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("default", registry) { registry.add<Default>("default"); }
