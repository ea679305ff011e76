// A feed-forward block: down(act(up(x))), or with a gate, down(act(gate(x)) * up(x)).
#include <shardwright/plugin.hpp>

#include "gating.hpp"

namespace {
using namespace shardwright;

using Values = std::vector<Value>;

/// x → gate and up, or up alone
Values project(Graph& g, const Values& inputs, const Data& keywords) {
  keywords.allow_only({});
  if (!g.attributes().flag("gated")) return {g.call("up", {inputs.front()})};
  return widened(g, [&](const char* role) { return g.call(role, {inputs.front()}); });
}

Values activate(Graph& g, const Values& inputs, const Data& keywords) {
  keywords.allow_only({});
  return {activated(g, inputs)};
}

class Mlp final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"hidden", "width",      "activation", "gated",     "fused",     "interleaved",
            "bias",   "transposed", "limit",      "up_offset", "sharpness", "limit_activated"};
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

  Value forward(Graph& g, Value x) const override { return g.call("down", {activated(g, project(g, {x}, {}))}); }

  std::map<std::string, StepFunction> functions() const override {
    return {{"project", project}, {"activate", activate}};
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
