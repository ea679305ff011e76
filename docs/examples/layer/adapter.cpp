// A bottleneck adapter (Houlsby et al., 2019): x + up(gelu(down(x))).
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class Adapter final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"hidden", "width"}; }

  // A dim takes its size from the attribute of its name.
  void declare(const Data& /*attributes*/, Declaration& holds) const override {
    holds.parameter("down.weight", {"width", "hidden"});
    holds.parameter("down.bias", {"width"});
    holds.parameter("up.weight", {"hidden", "width"});
    holds.parameter("up.bias", {"hidden"});
  }

  // No ranks and no collectives: the host adds the one all-reduce that the cut needs.
  Value forward(Graph& g, Value x) const override {
    const auto project = [&](Value v, const std::string& name) {
      const Value product = g.op("matmul", {v, g.parameter(name + ".weight")}, {{"trans_y", true}});
      return g.op("add", {product, g.parameter(name + ".bias")});
    };
    const Value narrow = g.op("elementwise_unary", {project(x, "down")}, {{"function", "gelu"}});
    return g.op("add", {x, project(narrow, "up")});
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("adapter", registry) {
  registry.add_layer<Adapter>("adapter", {"down.weight", "down.bias", "up.weight", "up.bias"})
      .pattern("tp1d", "width",
               {{"down.weight", cut("width")},
                {"down.bias", cut("width")},
                {"up.weight", cut("width")},
                {"up.bias", replicated()}});
}
