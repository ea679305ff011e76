// Convolutions over the last few tokens, with a filter for each channel. They are cut by channels.
#include <shardwright/checked.hpp>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

/// Its state is the rows that the next token's filter will reach.
class CausalConvolution final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"channels", "taps", "bias", "dilation", "activation"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    const std::int64_t dilation = attributes.has("dilation") ? attributes["dilation"].as_count() : 1;
    holds.dim("one", {1});
    holds.dim("past", {checked_multiply(attributes.at("taps").as_count() - 1, dilation)});
    holds.parameter("weight", {"channels", "one", "taps"});
    if (attributes.flag("bias")) holds.parameter("bias", {"channels"});
    holds.state("history", {"past", "channels"});
  }

  Value forward(Graph& g, Value x) const override {
    const Data& attributes = g.attributes();
    const auto results = g.ops("causal_convolution", {x, g.parameter("weight"), g.state("history")},
                               {{"dilation", attributes.integer("dilation", 1)}});
    g.update("history", results[1]);
    const Value y = g.has("bias") ? g.op("add", {results[0], g.parameter("bias")}) : results[0];
    return attributes.has("activation") ? g.op("elementwise_unary", {y}, {{"function", attributes["activation"]}}) : y;
  }

  Example example(const Pick& pick) const override {
    const Shape x{pick(1, 3), pick(1, 6), pick(1, 7)};
    return {{x}, {{"channels", x[2]}, {"taps", pick(1, 4)}, {"bias", pick(0, 1) == 1}, {"dilation", pick(1, 3)}}};
  }
};

/// A mixer of tokens with a gate on each side of its convolution, as in LFM2.
class GatedConvolution final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"hidden", "taps", "bias"}; }

  void declare(const Data& attributes, Declaration& holds) const override {
    const Dim hidden{attributes.at("hidden").as_count()};
    const bool bias = attributes.flag("bias");
    holds.child("input", "linear", {{"bias", bias}}, {{"in", hidden}, {"out", Dim::fused({hidden, hidden, hidden})}});
    holds.child("convolution", "causal_convolution", {{"taps", attributes.at("taps")}, {"bias", bias}},
                {{"channels", hidden}});
    holds.child("output", "linear", {{"bias", bias}}, {{"in", hidden}, {"out", hidden}});
  }

  Value forward(Graph& g, Value x) const override {
    // The gate before, the gate after, and what they gate.
    const auto parts = g.ops("split", {g.call("input", {x})}, {{"axis", -1}, {"num", 3}});
    const Value mixed = g.call("convolution", {g.op("multiply", {parts[0], parts[2]})});
    return g.call("output", {g.op("multiply", {parts[1], mixed})});
  }

  Example example(const Pick& pick) const override {
    const Shape x{pick(1, 3), pick(1, 6), pick(2, 9)};
    return {{x}, {{"hidden", x[2]}, {"taps", pick(1, 4)}, {"bias", pick(0, 1) == 1}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("short_convolution", registry) {
  registry.add_layer<CausalConvolution>("causal_convolution", {"weight", "bias"})
      .pattern("tp1d", "col", {{"weight", cut("channels")}, {"bias", cut("channels")}})
      .default_mode("tp1d", "replicate");
  registry.add_layer<GatedConvolution>("gated_convolution", {"input", "convolution", "output"})
      .pattern("tp1d", "channels",
               {{"input", in_mode("col")}, {"convolution", in_mode("col")}, {"output", in_mode("row")}});
}
