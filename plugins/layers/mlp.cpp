// A feed-forward block: down(act(up(x))), or with a gate, down(act(gate(x)) * up(x)).
#include <shardwright/plugin.hpp>

#include "gating.hpp"

namespace {
using namespace shardwright;

class Mlp final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden",      "width", "activation", "gated", "fused",
            "interleaved", "bias",  "transposed", "limit", "up_offset"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    const Dim hidden{attributes.at("hidden").as_count()};
    const Dim width{attributes.at("width").as_count()};
    Data linear;
    for (const char* flag : {"bias", "transposed"}) {
      if (attributes.flag(flag)) linear.set(flag, true);
    }
    if (attributes.flag("gated") && attributes.flag("fused")) {
      holds.child("gate_up", "linear", linear,
                  {{"in", hidden}, {"out", Dim::fused({width, width}, gate_rounds(attributes))}});
    } else {
      if (attributes.flag("gated")) holds.child("gate", "linear", linear, {{"in", hidden}, {"out", width}});
      holds.child("up", "linear", linear, {{"in", hidden}, {"out", width}});
    }
    holds.child("down", "linear", linear, {{"in", width}, {"out", hidden}});
  }

  Value forward(Graph& g, Value x) const override {
    if (!g.attributes().flag("gated")) return g.call("down", {activated(g, g.call("up", {x}))});
    if (g.has("gate_up")) return g.call("down", {gated(g, g.call("gate_up", {x}))});
    const Value gate = g.call("gate", {x});
    return g.call("down", {gated(g, gate, g.call("up", {x}))});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 9);
    Example example{{{pick(1, 3), pick(1, 4), hidden}},
                    {{"hidden", hidden}, {"width", pick(1, 9)}, {"activation", "silu"}}};
    for (const char* flag : {"gated", "fused", "interleaved", "bias", "transposed"})
      example.attributes.set(flag, pick(0, 1) == 1);
    return example;
  }
};

Placements widen_then_narrow(const std::string& first, const std::string& second) {
  return {{"gate", in_mode(first)}, {"up", in_mode(first)}, {"gate_up", in_mode(first)}, {"down", in_mode(second)}};
}

}  // namespace

SHARDWRIGHT_PLUGIN("mlp", registry) {
  Patterns& table = registry.add_layer<Mlp>("mlp", {"gate", "up", "gate_up", "down"});
  for (const char* pattern : {"tp1d", "tp2d", "tp2p5d", "tp3d"}) {
    table.pattern(pattern, "width", widen_then_narrow("col", "row"))
        .pattern(pattern, "hidden", widen_then_narrow("row", "col"));
  }
}
