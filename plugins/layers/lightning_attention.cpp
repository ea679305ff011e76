// Lightning attention (Qin et al., 2024): linear attention whose memories fade at a fixed rate for each head. It is a
// selective scan in which every step is 1.
#include <cmath>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

/// The logarithm of the share of each head's memory that a token leaves. The slopes are ALiBi's, times `slope_factor`.
Value rates(Graph& g, std::int64_t heads) {
  if (g.has("slopes"))
    return g.op("rescale", {g.op("reshape", {g.parameter("slopes")}, {{"shape", Shape{heads}}})}, {{"scale", -1}});
  std::vector<double> all;
  for (std::int64_t head = 1; head <= heads; ++head) {
    all.push_back(-g.attributes().real("slope_factor", 1) *
                  std::exp2(-8 * static_cast<double>(head) / static_cast<double>(heads)));
  }
  return g.constant(all, {heads});
}

class LightningAttention final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden", "heads", "head_dim", "activation", "epsilon", "slopes", "slope_factor"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    const std::int64_t heads = attributes.at("heads").as_count();
    const std::int64_t width = attributes.at("head_dim").as_count();
    if (heads > 65536) throw Error("there are too many heads", {.where = attributes["heads"].origin()});
    const Dim hidden{attributes.at("hidden").as_count()};
    const Dim all = Dim::of_units(heads, width, "heads");
    holds.dim("heads", Dim::of_units(heads, 1, "heads"));
    holds.dim("one", {1});
    holds.child("qkv", "linear", {}, {{"in", hidden}, {"out", Dim::fused({all, all, all}, heads)}});
    holds.child("gate", "linear", {}, {{"in", hidden}, {"out", all}});
    holds.child("norm", "norm", {{"epsilon", attributes["epsilon"]}, {"spans_ranks", true}}, {{"hidden", all}});
    holds.child("o", "linear", {}, {{"in", all}, {"out", hidden}});
    holds.state("memory", {"heads", "head_dim", "head_dim"});
    if (!attributes.flag("slopes")) return;
    holds.parameter("slopes", {"heads", "one", "one"});
    holds.keep_precision("slopes");
  }

  Value forward(Graph& g, Value x) const override {
    const std::int64_t heads = g.attributes()["heads"].as_int();
    const Value wide = g.op("elementwise_unary", {g.call("qkv", {x})}, {{"function", g.attributes().at("activation")}});
    const std::vector<Value> qkv = g.ops("split", {wide}, {{"axis", -1}, {"num", 3}, {"rounds", heads}});
    Shape steps = g.shape(x);
    steps.back() = heads;
    const std::vector<Value> results = g.ops(
        "selective_scan",
        {qkv[2], g.constant({1}, steps), rates(g, heads), qkv[1], qkv[0], g.constant({0}, {heads}), g.state("memory")},
        {});
    g.update("memory", results[1]);
    return g.call("o", {g.op("multiply", {g.call("norm", {results[0]}), g.op("sigmoid", {g.call("gate", {x})})})});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 9);
    return {{{pick(1, 3), pick(1, 5), hidden}},
            {{"hidden", hidden},
             {"heads", pick(1, 6)},
             {"head_dim", pick(2, 4)},
             {"activation", "silu"},
             {"slopes", pick(0, 1) == 1}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("lightning_attention", registry) {
  registry.add_layer<LightningAttention>("lightning_attention", {"qkv", "gate", "slopes", "o"})
      .pattern("tp1d", "heads",
               {{"qkv", in_mode("col")}, {"gate", in_mode("col")}, {"slopes", cut("heads")}, {"o", in_mode("row")}});
}
