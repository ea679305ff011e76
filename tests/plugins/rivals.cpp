// A stranger's layer and op that have the names of shipped ones, and compute something else.
#include <algorithm>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class Linear final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"in", "out"}; }
  void declare(const Data& /*attributes*/, Declaration& holds) const override {
    holds.parameter("weight", {"out", "in"});
  }

  Value forward(Graph& g, Value x) const override {
    const Value y = g.op("matmul", {x, g.parameter("weight")}, {{"trans_y", true}});
    return g.op("rescale", {y}, {{"scale", 3.0}});
  }
};

class Larger final : public Op {
 public:
  Larger() : Op("...i,...i->...i") {}

  void compute(const Kernel& kernel) const override {
    std::ranges::transform(kernel.inputs[0].floats(), kernel.inputs[1].floats(), kernel.outputs[0].floats().begin(),
                           [](float a, float b) { return std::max(a, b); });
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("rivals", registry) {
  registry.add_layer<Linear>("linear", {"weight"}).pattern("tp1d", "by_input", {{"weight", cut("in")}});
  registry.add<Larger>("add");
}
