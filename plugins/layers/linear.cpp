// y = x Wᵀ + b. The modes are named for the mathematics, however the weight is stored.
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class Linear final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"in", "out", "bias", "transposed", "keeps_partial"}; }

  void declare(const Data& attributes, Declaration& holds) const override {
    if (attributes.flag("transposed")) {
      holds.parameter("weight", {"in", "out"});
    } else {
      holds.parameter("weight", {"out", "in"});
    }
    if (attributes.flag("bias")) holds.parameter("bias", {"out"});
  }

  // With `in` cut, the product is a partial sum. The rule for `add` has it reduced first, which is what keeps the
  // bias from being counted once for each rank.
  Value forward(Graph& g, Value x) const override {
    Data options{{"trans_y", !g.attributes().flag("transposed")}};
    if (g.attributes().flag("keeps_partial")) options.set("keeps_partial", true);
    const Value y = g.op("matmul", {x, g.parameter("weight")}, options);
    return g.has("bias") ? g.op("add", {y, g.parameter("bias")}) : y;
  }

  Example example(const Pick& pick) const override {
    Example example = Layer::example(pick);
    for (const char* flag : {"bias", "transposed"}) example.attributes.set(flag, pick(0, 1) == 1);
    return example;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("linear", registry) {
  registry.add_layer<Linear>("linear", {"weight", "bias"})
      .pattern("tp1d", "col", {{"weight", cut("out")}, {"bias", cut("out")}})
      .pattern("tp1d", "row", {{"weight", cut("in")}, {"bias", replicated()}})
      .default_mode("tp1d", "col")
      // On a grid, `col` takes inputs cut over x and gives outputs cut over y; `row` goes back.
      .pattern("tp2d", "col", {{"weight", cut("out", {"y"}).cut("in", {"x"})}, {"bias", cut("out", {"y"})}})
      .pattern("tp2d", "row", {{"weight", cut("in", {"y"}).cut("out", {"x"})}, {"bias", cut("out", {"x"})}})
      // Copies of that grid along z share the batch.
      .pattern("tp2p5d", "col", {{"weight", cut("out", {"y"}).cut("in", {"x"})}, {"bias", cut("out", {"y"})}})
      .pattern("tp2p5d", "row", {{"weight", cut("in", {"y"}).cut("out", {"x"})}, {"bias", cut("out", {"x"})}})
      .batch_axes("tp2p5d", {"z"})
      // No two ranks hold the same weights.
      .pattern("tp3d", "col", {{"weight", cut("out", {"y", "z"}).cut("in", {"x"})}, {"bias", cut("out", {"y", "z"})}})
      .pattern("tp3d", "row", {{"weight", cut("in", {"y", "z"}).cut("out", {"x"})}, {"bias", cut("out", {"x"})}});
}
