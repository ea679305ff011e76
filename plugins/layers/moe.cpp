// A mixture of experts: a router picks some for each token, and a shared expert may see all tokens.
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

using Keys = std::vector<std::string>;

/// The entries of a table that are given, among `keys`.
Data picked(const Data& table, const Keys& keys) {
  Data some = Data::Table{};
  for (const std::string& key : keys) {
    if (table.has(key)) some.set(key, table[key]);
  }
  return some;
}

/// A child's attributes, with the checkpoint's names for its own parts.
Data named(Data attributes, const Data& parent, const Keys& parts) {
  attributes.set("names", picked(parent["names"], parts));
  return attributes;
}

/// Yields each expert's weight for each token.
class Router final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden", "experts", "top_k", "bias", "correction", "score", "normalise", "scale", "groups", "top_groups"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    holds.parameter("weight", {"experts", "hidden"});
    for (const char* role : {"bias", "correction"}) {
      if (attributes.flag(role)) holds.parameter(role, {"experts"});
    }
    // Its values lie close together, and their differences choose the experts.
    if (attributes.flag("correction")) holds.keep_precision("correction");
  }

  Value forward(Graph& g, Value x) const override {
    std::vector<Value> inputs{g.op("matmul", {x, g.parameter("weight")}, {{"trans_y", true}})};
    if (g.has("bias")) inputs[0] = g.op("add", {inputs[0], g.parameter("bias")});
    if (g.has("correction")) inputs.push_back(g.parameter("correction"));
    return g.op("route", inputs, g.attributes());
  }

  Example example(const Pick& pick) const override {
    Example example = Layer::example(pick);
    example.attributes.set("top_k", pick(1, 2));
    return example;
  }
};

class Moe final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden",  "experts", "top_k",       "router", "width",      "shared_width", "shared_gate", "activation",
            "stacked", "fused",   "interleaved", "bias",   "transposed", "limit",        "up_offset"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    attributes["router"].allow_only(Router().attributes());
    Data router = attributes["router"];
    for (const char* key : {"hidden", "experts", "top_k"}) router.set(key, attributes.at(key));
    holds.child("router", "router", named(router, attributes, {"correction"}), {});

    const Keys parts{"gate", "up", "gate_up", "down", "gate_up_bias", "down_bias"};
    Data each = picked(attributes, {"hidden", "width", "activation", "fused", "interleaved", "bias", "transposed",
                                    "limit", "up_offset"});
    each.set("gated", true);
    Data all = named(each, attributes, parts);
    all.set("experts", attributes["experts"]);
    holds.child("experts", attributes.flag("stacked") ? "stacked_experts" : "experts", all, {});

    if (attributes.integer("shared_width", 0) == 0) return;
    each.set("width", attributes["shared_width"]);
    holds.child("shared", "mlp", named(each, attributes, parts), {});
    if (attributes.flag("shared_gate"))
      holds.child("shared_gate", "linear", {{"in", attributes["hidden"]}, {"out", 1}}, {});
  }

  Value forward(Graph& g, Value x) const override {
    const Value weights = g.call("router", {x});
    const Value routed = g.op("dispatch", {weights, x}, {{"top_k", g.attributes()["top_k"]}});
    const Value mixed = g.op("combine", {weights, g.call("experts", {routed})});
    if (!g.has("shared")) return mixed;
    Value shared = g.call("shared", {x});
    if (g.has("shared_gate"))
      shared = g.op("multiply",
                    {shared, g.op("elementwise_unary", {g.call("shared_gate", {x})}, {{"function", "sigmoid"}})});
    return g.op("add_partial", {mixed, shared});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 6);
    return {{{pick(1, 3), pick(1, 4), hidden}},
            {{"hidden", hidden},
             {"experts", pick(2, 9)},
             {"top_k", pick(1, 2)},
             {"width", pick(1, 7)},
             {"shared_width", pick(0, 4)},
             {"shared_gate", pick(0, 1) == 1},
             {"activation", "silu"},
             {"stacked", pick(0, 1) == 1}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("moe", registry) {
  registry.add_layer<Router>("router", {});
  Patterns& table = registry.add_layer<Moe>("moe", {"experts", "shared", "shared_gate"});
  for (const char* mode : {"width", "whole"})
    table.pattern("tp1d", mode,
                  {{"experts", in_mode(mode)}, {"shared", in_mode("width")}, {"shared_gate", replicated()}});
}
