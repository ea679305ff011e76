// RMS and layer normalisation over the last dim. The gain is `offset` + weight.
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class Norm final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"hidden", "type", "epsilon", "bias", "offset"}; }

  void declare(const Data& attributes, Declaration& holds) const override {
    holds.parameter("weight", {"hidden"});
    if (attributes.flag("bias")) holds.parameter("bias", {"hidden"});
  }

  Value forward(Graph& g, Value x) const override {
    const std::string type = g.attributes().text("type", "rms");
    if (type != "rms" && type != "layer")
      throw Error("unknown norm `" + type + "`", {.where = g.attributes()["type"].origin(), .works = "rms or layer"});
    Value gain = g.parameter("weight");
    if (g.attributes().has("offset")) gain = g.op("rescale", {gain}, {{"shift", g.attributes()["offset"]}});
    const Value y = g.op(type + "_norm", {x, gain}, {{"epsilon", g.attributes().real("epsilon", 1e-5)}});
    return g.has("bias") ? g.op("add", {y, g.parameter("bias")}) : y;
  }

  Example example(const Pick& pick) const override {
    Example example = Layer::example(pick);
    example.attributes.set("type", pick(0, 1) == 1 ? "rms" : "layer");
    example.attributes.set("bias", pick(0, 1) == 1);
    return example;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("norm", registry) {
  registry.add_layer<Norm>("norm", {"weight", "bias"})
      .pattern("tp1d", "col", {{"weight", cut("hidden")}, {"bias", cut("hidden")}})
      .default_mode("tp1d", "replicate");
}
