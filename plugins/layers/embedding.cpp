// A table with one row for each id.
#include <shardwright/plugin.hpp>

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

/// Learned positions. A kind of its own, since the table is small and is not cut unless a job asks.
class Positions final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"positions", "hidden", "offset", "padding_id"}; }

  void declare(const Data& /*attributes*/, Declaration& holds) const override {
    holds.parameter("weight", {"positions", "hidden"});
  }

  Value forward(Graph& g, Value ids) const override {
    const Data counting{{"offset", g.attributes()["offset"]}, {"padding_id", g.attributes()["padding_id"]}};
    return g.op("embedding", {g.op("positions", {ids}, counting), g.parameter("weight")});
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
