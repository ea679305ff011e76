// The recurrent layer of Mamba-2 (Dao and Gu, 2024), cut by heads. It has two states: the last few rows that its
// convolution saw, and each head's memory.
#include <shardwright/plugin.hpp>

#include "scan.hpp"

namespace {
using namespace shardwright;

class Mixer final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden", "heads", "head_dim", "groups", "state_size", "taps", "epsilon"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    const auto size = [&](const char* name) { return attributes.at(name).as_count(); };
    const Dim hidden{size("hidden")};
    const Dim heads = Dim::of_units(size("heads"), 1, "heads");
    const Dim inner = Dim::of_units(size("heads"), size("head_dim"), "heads");
    const Dim group = Dim::following(heads, size("groups"), size("state_size"));
    holds.dim("heads", heads);
    holds.dim("inner", inner);
    holds.dim("channels", Dim::fused({inner, group, group}));
    holds.dim("one", {1});
    holds.dim("past", {size("taps") - 1});

    holds.child("in_proj", "linear", {}, {{"in", hidden}, {"out", Dim::fused({inner, inner, group, group, heads})}});
    holds.parameter("conv1d.weight", {"channels", "one", "taps"});
    holds.parameter("conv1d.bias", {"channels"});
    for (const char* role : {"dt_bias", "A_log", "D"}) holds.parameter(role, {"heads"});
    holds.parameter("norm.weight", {"inner"});
    holds.child("out_proj", "linear", {}, {{"in", inner}, {"out", hidden}});
    // Wherever the parameters' channels and heads are cut, so are these.
    holds.state("history", {"past", "channels"});
    holds.state("memory", {"heads", "head_dim", "state_size"});
  }

  Value forward(Graph& g, Value input) const override {
    const auto size = [&](const char* name) { return g.attributes().at(name).as_count(); };
    const std::int64_t inner = size("heads") * size("head_dim");
    const std::int64_t group = size("groups") * size("state_size");
    const auto split = [&](Value v, const Shape& sections) {
      return g.ops("split", {v}, {{"axis", -1}, {"sections", sections}});
    };
    const auto silu = [&](Value v) { return g.op("elementwise_unary", {v}, {{"function", "silu"}}); };

    // The gate, all that is convolved, and the steps.
    const auto parts = split(g.call("in_proj", {input}), {inner, inner + 2 * group, size("heads")});
    const auto convolved =
        g.ops("causal_convolution", {parts[1], g.parameter("conv1d.weight"), g.state("history")}, {});
    g.update("history", convolved[1]);
    const auto xbc = split(silu(g.op("add", {convolved[0], g.parameter("conv1d.bias")})), {inner, group, group});

    const Value step = g.op("softplus", {g.op("add", {parts[2], g.parameter("dt_bias")})});
    const Value rate = g.op("multiply", {g.op("exp", {g.parameter("A_log")}), g.constant(-1)});
    const auto scanned = g.ops("scan", {xbc[0], step, rate, xbc[1], xbc[2], g.parameter("D"), g.state("memory")}, {});
    g.update("memory", scanned[1]);

    const Value gated = normalised(g, g.op("multiply", {scanned[0], silu(parts[0])}), size("groups"));
    return g.call("out_proj", {g.op("multiply", {gated, g.parameter("norm.weight")})});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 9);
    const std::int64_t groups = pick(1, 3);
    Data sizes{{"hidden", hidden}, {"groups", groups}, {"heads", groups * pick(1, 4)}};
    for (const char* name : {"head_dim", "state_size", "taps"}) sizes.set(name, pick(2, 4));
    return {{{pick(1, 3), pick(1, 6), hidden}}, sizes};
  }

 private:
  /// Divides each group of heads by its root mean square.
  static Value normalised(Graph& g, Value x, std::int64_t groups) {
    const Value grouped = g.op("reshape", {x}, {{"shape", Shape{0, 0, groups, -1}}});
    const Value squares = g.op("multiply", {grouped, grouped});
    const Value sum = g.op("reduce_sum", {squares}, {{"axis", Shape{3}}, {"keep_dim", true}});
    const Value mean = g.op("divide", {sum, g.constant(static_cast<double>(g.shape(grouped)[3]))});
    const Value scale = g.op("rsqrt", {g.op("add", {mean, g.constant(g.attributes().real("epsilon", 1e-5))})});
    return g.op("reshape", {g.op("multiply", {grouped, scale})}, {{"shape", Shape{0, 0, -1}}});
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("mixer", registry) {
  registry.add<example::Scan>("scan");
  registry
      .add_layer<Mixer>("mixer",
                        {"in_proj", "conv1d.weight", "conv1d.bias", "dt_bias", "A_log", "D", "norm.weight", "out_proj"})
      .pattern("tp1d", "heads",
               {{"in_proj", in_mode("col")},
                {"conv1d.weight", cut("channels")},
                {"conv1d.bias", cut("channels")},
                {"dt_bias", cut("heads")},
                {"A_log", cut("heads")},
                {"D", cut("heads")},
                {"norm.weight", cut("inner")},
                {"out_proj", in_mode("row")}});
}
