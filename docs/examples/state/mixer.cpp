// A minimal GRU (Feng et al., 2024), cut by channels. Each channel remembers one number, and a gate says how much of
// that each token replaces.
#include <algorithm>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

/// candidates, gates, memory → the memory after each token, and after the last. Time is never cut.
class Blend final : public Op {
 public:
  Blend() : Op("batch _time channel, batch _time channel, batch channel -> batch _time channel, batch channel") {}

  void compute(const Kernel& kernel) const override {
    const Shape& shape = kernel.inputs[0].shape;
    const std::span<float> candidates = kernel.inputs[0].floats();
    const std::span<float> gates = kernel.inputs[1].floats();
    const std::span<float> results = kernel.outputs[0].floats();
    const std::span<float> memories = kernel.outputs[1].floats();
    std::ranges::copy(kernel.inputs[2].floats(), memories.begin());
    for (std::int64_t i = 0; i < std::ssize(results); ++i) {
      float& memory = memories[i / (shape[1] * shape[2]) * shape[2] + i % shape[2]];
      memory += gates[i] * (candidates[i] - memory);
      results[i] = memory;
    }
  }
};

class Mixer final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"hidden", "channels"}; }

  void declare(const Data& attributes, Declaration& holds) const override {
    const Dim hidden{attributes.at("hidden").as_count()};
    const Dim channels{attributes.at("channels").as_count()};
    holds.child("in_proj", "linear", {}, {{"in", hidden}, {"out", Dim::fused({channels, channels})}});
    holds.parameter("gate_bias", {"channels"});
    holds.child("out_proj", "linear", {}, {{"in", channels}, {"out", hidden}});
    // Wherever the bias's channels are cut, so are these.
    holds.state("memory", {"channels"});
  }

  Value forward(Graph& g, Value x) const override {
    const auto halves = g.ops("split", {g.call("in_proj", {x})}, {{"axis", -1}, {"num", 2}});
    const Value gates = g.op("sigmoid", {g.op("add", {halves[1], g.parameter("gate_bias")})});
    const auto blended = g.ops("blend", {halves[0], gates, g.state("memory")}, {});
    g.update("memory", blended[1]);
    return g.call("out_proj", {blended[0]});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t hidden = pick(3, 9);
    return {{{pick(1, 3), pick(1, 6), hidden}}, {{"hidden", hidden}, {"channels", pick(2, 9)}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("mixer", registry) {
  registry.add<Blend>("blend");
  registry.add_layer<Mixer>("mixer", {"in_proj", "gate_bias", "out_proj"})
      .pattern("tp1d", "channels",
               {{"in_proj", in_mode("col")}, {"gate_bias", cut("channels")}, {"out_proj", in_mode("row")}});
}
