// The experts of a mixture, stored one by one or stacked. Both take and give [experts, batch, tokens, hidden].
#include <shardwright/plugin.hpp>

#include "gating.hpp"

namespace {
using namespace shardwright;

Example experts_example(const Pick& pick, std::initializer_list<const char*> flags) {
  const Shape input{pick(1, 7), pick(1, 3), pick(1, 3), pick(2, 6)};
  Example example{{input},
                  {{"experts", input[0]}, {"hidden", input[3]}, {"width", pick(1, 7)}, {"activation", "silu"}}};
  for (const char* flag : flags) example.attributes.set(flag, pick(0, 1) == 1);
  return example;
}

/// Each is an `mlp`, under its global number.
class Experts final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"experts", "hidden",     "width", "activation", "gated",     "fused",          "interleaved",
            "bias",    "transposed", "limit", "up_offset",  "sharpness", "limit_activated"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    Data::Table each = attributes.as_table();
    std::erase_if(each, [](const Data::Entry& entry) {
      return entry.second.is_null() || entry.first == "experts" || entry.first == "mode";
    });
    holds.stack("expert", "experts", "mlp", std::move(each));
  }

  Value forward(Graph& g, Value x) const override { return g.call("expert", {x}); }
  Example example(const Pick& pick) const override { return experts_example(pick, {"gated", "fused", "bias"}); }
};

class StackedExperts final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"experts", "hidden",    "width",     "activation",      "interleaved", "bias", "transposed",
            "limit",   "up_offset", "sharpness", "limit_activated", "gated",       "fused"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    const Dim hidden{attributes.at("hidden").as_count()};
    const Dim width{attributes.at("width").as_count()};
    holds.dim("experts", Dim::of_units(attributes.at("experts").as_count(), 1, "experts"));
    const auto projection = [&](const std::string& role, const Dim& in, const Dim& out) {
      holds.dim("in", in);
      holds.dim("out", out);
      const bool transposed = attributes.flag("transposed");
      holds.parameter(role, {"experts", transposed ? "in" : "out", transposed ? "out" : "in"});
      if (attributes.flag("bias")) holds.parameter(role + "_bias", {"experts", "out"});
    };
    if (attributes.flag("gated", true) && attributes.flag("fused", true)) {
      projection("gate_up", hidden, Dim::fused({width, width}, gate_rounds(attributes)));
    } else {
      if (attributes.flag("gated", true)) projection("gate", hidden, width);
      projection("up", hidden, width);
    }
    projection("down", width, hidden);
  }

  Value forward(Graph& g, Value x) const override {
    const auto project = [&](const std::string& role, Value in) {
      const Value y =
          g.op("matmul", {in, g.stacked_parameter(role)}, {{"trans_y", !g.attributes().flag("transposed")}});
      return g.has(role + "_bias") ? g.op("add", {y, g.stacked_parameter(role + "_bias")}) : y;
    };
    return project("down", activated(g, widened(g, [&](const char* role) { return project(role, x); })));
  }

  Example example(const Pick& pick) const override {
    return experts_example(pick, {"gated", "fused", "interleaved", "bias", "transposed"});
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("experts", registry) {
  const Placement dealt = cut("experts", {"ep"});
  const Placement whole = cut("experts", {"ep", "tp"});
  registry.add_layer<Experts>("experts", {"expert"})
      .pattern("tp1d", "width", {{"expert", in_mode("width").cut("experts", {"ep"})}})
      .pattern("tp1d", "whole", {{"expert", whole}});
  Placements by_width;
  Placements by_expert;
  for (const std::string role :
       {"gate_up", "gate_up_bias", "down", "down_bias", "gate", "gate_bias", "up", "up_bias"}) {
    by_width[role] = role == "down_bias" ? dealt : dealt.cut(role == "down" ? "in" : "out", {"tp"});
    by_expert[role] = whole;
  }
  registry
      .add_layer<StackedExperts>(
          "stacked_experts", {"gate_up", "gate_up_bias", "down", "down_bias", "gate?", "gate_bias?", "up?", "up_bias?"})
      .pattern("tp1d", "width", by_width)
      .pattern("tp1d", "whole", by_expert);
}
