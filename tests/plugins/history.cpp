// A layer that mixes each token with those before it. Its attribute `how`, or else the variable HOW, says in which
// way, and most of the ways forget something while decoding.
#include <algorithm>
#include <cstdlib>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

/// The sum of each token and all before it in the same call.
class RunningSum final : public Op {
 public:
  RunningSum() : Op("b _t c -> b _t c") {}

  void compute(const Kernel& kernel) const override {
    const std::span<float> x = kernel.inputs[0].floats();
    const std::span<float> y = kernel.outputs[0].floats();
    const Shape& shape = kernel.inputs[0].shape;
    for (std::int64_t i = 0; i < std::ssize(x); ++i) y[i] = x[i] + (i / shape[2] % shape[1] > 0 ? y[i - shape[2]] : 0);
  }
};

class Smoother final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"hidden", "how"}; }

  void declare(const Data& attributes, Declaration& holds) const override {
    holds.parameter("gain", {"hidden"});
    holds.dim("past", {2});
    holds.dim("other", {attributes.integer("hidden", 0)});
    holds.state("history", {"past", attributes.text("how") == "by_another_name" ? "other" : "hidden"});
  }

  Value forward(Graph& g, Value input) const override {
    const char* usual = std::getenv("HOW");
    const std::string how = g.attributes().text("how", usual != nullptr ? usual : "rightly");
    const Value x = g.op("multiply", {input, g.parameter("gain")});
    if (how == "by_an_op_that_forgets") return g.op("running_sum", {x});
    if (how == "as_if_a_cache") return g.remember("history", x);
    if (how == "looking_ahead") return g.op("softmax", {x}, {{"axis", 1}});

    std::vector<double> taps;
    for (std::int64_t channel = 0; channel < g.shape(x)[2]; ++channel)
      taps.insert(taps.end(), {0.25, static_cast<double>(channel % 3), 1});
    const Value filter = g.constant(taps, {g.shape(x)[2], how == "with_a_short_filter" ? 2 : 3});
    if (how == "with_no_history") return g.op("causal_convolution", {x, filter});
    const std::vector<Value> results = g.ops("causal_convolution", {x, filter, g.state("history")}, {});
    if (how != "with_no_update") g.update("history", how == "with_a_wrong_shape" ? filter : results[1]);
    if (how == "with_two_updates") g.update("history", results[1]);
    return results[0];
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("history", registry) {
  registry.add<RunningSum>("running_sum");
  registry.add_layer<Smoother>("smoother", {"gain"}).pattern("tp1d", "hidden", {{"gain", cut("hidden")}});
}
