// A table with one row for each id.
#include <shardwright/plugin.hpp>
#include <shardwright/tables.hpp>

namespace {
using namespace shardwright;

class Embedding final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"vocab", "hidden"}; }

  void declare(const Data& /*attributes*/, Declaration& holds) const override {
    holds.parameter("weight", {"vocab", "hidden"});
  }

  Value forward(Graph& g, Value ids) const override { return g.op("embedding", {ids, g.parameter("weight")}); }

  Example example(const Pick& pick) const override {
    const std::int64_t rows = pick(4, 9);
    return {{{pick(1, 3), pick(1, 4)}}, {{"vocab", rows}, {"hidden", pick(1, 9)}}, {{0, rows}}};
  }
};

/// A row for each token's position. A kind of its own, since the table is small and is not cut unless a job asks.
/// With `sinusoids` the rows are computed. A `causal` one remembers how much padding it has passed over.
class Positions final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"positions", "hidden", "offset", "padding_id", "sinusoids", "causal"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    if (!attributes.has("sinusoids")) holds.parameter("weight", {"positions", "hidden"});
    if (!attributes.flag("causal") || !attributes.has("padding_id")) return;
    holds.dim("count", Dim{1});
    holds.state("padding", {"count"});
  }

  Value forward(Graph& g, Value ids) const override {
    const Data counting{{"offset", g.attributes()["offset"]}, {"padding_id", g.attributes()["padding_id"]}};
    const std::vector<Value> counted =
        g.ops("positions", g.has("padding") ? std::vector{ids, g.state("padding")} : std::vector{ids}, counting);
    if (g.has("padding")) g.update("padding", counted[1]);
    if (g.has("weight")) return g.op("embedding", {counted[0], g.parameter("weight")});
    return g.op("sinusoids", {counted[0]},
                overlaid(g.attributes()["sinusoids"], {{"width", g.attributes().at("hidden")}}));
  }

  Example example(const Pick& pick) const override {
    const std::int64_t rows = pick(4, 9);
    return {{{pick(1, 3), pick(1, 4)}}, {{"positions", rows}, {"hidden", pick(1, 9)}}, {{0, rows}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("embedding", registry) {
  registry.add_layer<Embedding>("embedding", {"weight"})
      .pattern("tp1d", "row", {{"weight", cut("vocab")}})
      .pattern("tp1d", "col", {{"weight", cut("hidden")}})
      .default_mode("tp1d", "row")
      // `row` suits a tied head in linear's mode `col`.
      .pattern("tp2d", "row", {{"weight", cut("vocab", {"y"}).cut("hidden", {"x"})}})
      .pattern("tp2d", "col", {{"weight", cut("hidden", {"y"}).cut("vocab", {"x"})}})
      .pattern("tp2p5d", "row", {{"weight", cut("vocab", {"y"}).cut("hidden", {"x"})}})
      .pattern("tp2p5d", "col", {{"weight", cut("hidden", {"y"}).cut("vocab", {"x"})}})
      .batch_axes("tp2p5d", {"z"})
      .pattern("tp3d", "row", {{"weight", cut("vocab", {"y", "z"}).cut("hidden", {"x"})}})
      .pattern("tp3d", "col", {{"weight", cut("hidden", {"y", "z"}).cut("vocab", {"x"})}});
  registry.add_layer<Positions>("positions", {"weight"})
      .pattern("tp1d", "row", {{"weight", cut("positions")}})
      .pattern("tp1d", "col", {{"weight", cut("hidden")}})
      .default_mode("tp1d", "replicate");
}
