// Two ops: one whose rule is a line of factors, and one whose rule overrides the engine.
#include <algorithm>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

/// A causal convolution over time, with a filter for each channel, as in Mamba.
/// It needs neighbouring tokens and the whole filter, so `_time` and `_tap` are never cut.
class CausalConvolution final : public Op {
 public:
  CausalConvolution() : Op("batch _time channel, channel _tap -> batch _time channel") {}

  void compute(const Kernel& kernel) const override {
    const std::span<float> x = kernel.inputs[0].floats();
    const std::span<float> filters = kernel.inputs[1].floats();
    const std::span<float> y = kernel.outputs[0].floats();
    const std::int64_t times = kernel.inputs[0].shape[1];
    const std::int64_t channels = kernel.inputs[0].shape[2];
    const std::int64_t taps = kernel.inputs[1].shape[1];
    for (std::int64_t i = 0; i < std::ssize(y); ++i) {
      y[i] = 0;
      for (std::int64_t back = 0; back < std::min(taps, i / channels % times + 1); ++back) {
        y[i] += x[i - back * channels] * filters[i % channels * taps + taps - 1 - back];
      }
    }
  }
};

/// Multiplies by a constant. The engine takes no function to be linear, and would reduce a partial sum first.
/// This one is linear, so the sum can wait.
class Scale final : public Op {
 public:
  Scale() : Op("... -> ...") {}

  Inference infer(const Request& request) const override {
    Inference inference = Op::infer(request);
    if (request.direction == Direction::forward && request.inputs[0].spec.reduction == Reduction::sum) {
      inference.inputs[0].spec.partial = inference.outputs[0].spec.partial = request.inputs[0].spec.partial;
    }
    return inference;
  }

  void compute(const Kernel& kernel) const override {
    const auto factor = static_cast<float>(kernel.attributes.real("factor", 2));
    std::ranges::transform(kernel.inputs[0].floats(), kernel.outputs[0].floats().begin(),
                           [&](float x) { return factor * x; });
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("ops", registry) {
  registry.add<CausalConvolution>("causal_convolution");
  registry.add<Scale>("scale");
}
