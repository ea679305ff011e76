// The recurrent layer of Griffin (De et al., 2024): a convolution, a linear recurrence with two gates, and a gate on
// the result. The first two gates mix only the channels of one head, so the layer is cut by heads.
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class GatedRecurrence final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"hidden", "heads", "head_dim", "taps", "activation"}; }

  void declare(const Data& attributes, Declaration& holds) const override {
    const Dim hidden{attributes.at("hidden").as_count()};
    const Dim heads = Dim::of_units(attributes.at("heads").as_count(), 1, "heads");
    const Dim channels = Dim::of_units(heads.size, attributes.at("head_dim").as_count(), "heads");
    const Data biased{{"bias", true}};
    for (const char* role : {"input", "gate"}) holds.child(role, "linear", biased, {{"in", hidden}, {"out", channels}});
    holds.child("convolution", "causal_convolution", {{"taps", attributes.at("taps")}, {"bias", true}},
                {{"channels", channels}});
    holds.child("output", "linear", biased, {{"in", channels}, {"out", hidden}});
    holds.dim("heads", heads);
    holds.dim("channels", channels);
    for (const std::string role : {"intake", "decay"}) {
      holds.parameter(role + "_weight", {"heads", "head_dim", "head_dim"});
      holds.parameter(role + "_bias", {"heads", "head_dim"});
    }
    holds.parameter("rate", {"channels"});
    holds.state("memory", {"channels"});
  }

  Value forward(Graph& g, Value input) const override {
    const auto swapped = [&](Value value) { return g.op("transpose", {value}, {{"perm", Shape{0, 2, 1, 3}}}); };
    const Value x = g.call("convolution", {g.call("input", {input})});
    const Value heads = swapped(g.op("reshape", {x}, {{"shape", Shape{0, 0, g.attributes()["heads"].as_count(), -1}}}));
    const auto share = [&](const std::string& role) {
      const Value mixed = swapped(g.op("matmul", {heads, g.parameter(role + "_weight")}));
      const Value logits = g.op("add", {mixed, g.parameter(role + "_bias")});
      return g.op("sigmoid", {g.op("reshape", {logits}, {{"shape", Shape{0, 0, -1}}})});
    };
    const Value rate = g.op("rescale", {g.op("softplus", {g.parameter("rate")})}, {{"scale", -8}});
    const Value taken = g.op("multiply", {x, share("intake")});
    const Value log_decay = g.op("multiply", {share("decay"), rate});
    const auto results = g.ops("linear_recurrence", {taken, log_decay, g.state("memory")}, {});
    g.update("memory", results[1]);
    const Value gate =
        g.op("elementwise_unary", {g.call("gate", {input})}, {{"function", g.attributes().at("activation")}});
    return g.call("output", {g.op("multiply", {results[0], gate})});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 9);
    Data all{{"hidden", hidden}, {"heads", pick(1, 7)}, {"head_dim", pick(1, 4)}, {"taps", pick(1, 4)}};
    all.set("activation", "gelu");
    return {{{pick(1, 3), pick(1, 6), hidden}}, all};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("gated_recurrence", registry) {
  Placements by_heads{{"output", in_mode("row")}, {"rate", cut("channels")}};
  for (const char* role : {"input", "gate", "convolution"}) by_heads[role] = in_mode("col");
  for (const char* role : {"intake_weight", "intake_bias", "decay_weight", "decay_bias"}) by_heads[role] = cut("heads");
  std::vector<std::string> roles;
  for (const auto& placed : by_heads) roles.push_back(placed.first);
  registry.add_layer<GatedRecurrence>("gated_recurrence", roles).pattern("tp1d", "heads", by_heads);
}
