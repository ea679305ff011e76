// A causal convolution over time with a filter for each channel, as in Mamba and its kin.
#include <shardwright/checked.hpp>

#include "timeline.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// The tokens from one tap to the next.
std::int64_t dilation_of(const Data& attributes) {
  return attributes.has("dilation") ? attributes["dilation"].as_count() : 1;
}

/// x [batch, time, channel], filter [channel, tap] or torch's [channel, 1, tap] → y.
/// A third input is the history, the (tap - 1) × `dilation` rows before x. A second result is then its next value.
class CausalConvolution final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 2 || inputs.size() == 3, "it takes x, a filter and perhaps the history");
    const bool is_torchs = inputs[1].size() == 3;
    const std::string history = inputs.size() == 3 ? ", batch _past channel" : "";
    Signature signature = factors("batch _time channel, channel " + std::string(is_torchs ? "_one _tap" : "_tap") +
                                      history + " -> batch _time channel" + history,
                                  inputs);
    require(inputs[1].back() > 0 && (!is_torchs || inputs[1][1] == 1), "each channel must have one filter of its own");
    const std::int64_t reach = checked_multiply(inputs[1].back() - 1, dilation_of(attributes));
    require(history.empty() || inputs[2][1] == reach,
            "the history must have one row fewer than the filter has taps, times the dilation");
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const bool has_history = kernel.inputs.size() == 3;
    const std::int64_t taps = kernel.inputs[1].shape.back();
    const std::int64_t dilation = dilation_of(kernel.attributes);
    if (!has_history && taps > 1 && kernel.position > 0) {
      throw Error("it is decoding, and is given no history",
                  {.works = "a state [taps - 1, channels] as its third input, updated with its second result"});
    }
    const Timeline x(kernel.inputs[0], has_history ? &kernel.inputs[2] : nullptr);
    const Timeline y(kernel.outputs[0], nullptr);
    const std::int64_t batches = kernel.inputs[0].shape[0];

    // Tap by tap, so that the inner loop runs along the channels of both.
    const std::span<float> filters = kernel.inputs[1].floats();
    std::vector<float> by_tap(filters.size());
    for (std::int64_t c = 0; c < x.channels; ++c) {
      for (std::int64_t tap = 0; tap < taps; ++tap) by_tap[tap * x.channels + c] = filters[c * taps + tap];
    }
    for_rows(kernel, batches * x.tokens, x.channels, [&](std::int64_t r) {
      float* out = y.row(r / x.tokens, r % x.tokens);
      std::fill_n(out, x.channels, 0.0F);
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        const float* in = x.row(r / x.tokens, r % x.tokens + (tap + 1 - taps) * dilation);
        if (in == nullptr) continue;
        for (std::int64_t c = 0; c < x.channels; ++c) out[c] += in[c] * by_tap[tap * x.channels + c];
      }
    });
    if (has_history) x.write_history(kernel.outputs[1]);
  }

  bool gradient(const Kernel& kernel) const override {
    const bool has_history = kernel.outputs.size() == 3;
    const std::int64_t taps = kernel.inputs[1].shape.back();
    const std::int64_t dilation = dilation_of(kernel.attributes);
    const Timeline x(kernel.inputs[0], has_history ? &kernel.inputs[2] : nullptr);
    const Timeline incoming(kernel.inputs.back(), nullptr);
    const Timeline of_x(kernel.outputs[0], has_history ? &kernel.outputs[2] : nullptr);
    const std::span<float> filters = kernel.inputs[1].floats();
    const std::span<float> of_filters = kernel.outputs[1].floats();
    for (const Array& output : kernel.outputs) std::ranges::fill(output.floats(), 0.0F);
    for (std::int64_t r = 0; r < kernel.inputs[0].shape[0] * x.tokens; ++r) {
      const float* slopes = incoming.row(r / x.tokens, r % x.tokens);
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        const std::int64_t token = r % x.tokens + (tap + 1 - taps) * dilation;
        const float* in = x.row(r / x.tokens, token);
        float* of_in = of_x.row(r / x.tokens, token);
        for (std::int64_t c = 0; in != nullptr && c < x.channels; ++c) {
          of_in[c] += slopes[c] * filters[c * taps + tap];
          of_filters[c * taps + tap] += slopes[c] * in[c];
        }
      }
    }
    return true;
  }

  /// With so few taps it is bound by memory, as a pointwise op is. A trainer has no history to keep.
  Cost cost(const Kernel& kernel) const override {
    Cost cost = Op::cost(kernel);
    cost.kept = {0, 1};
    return cost;
  }

  Example example(const Pick& pick) const override {
    const Shape x{pick(1, 4), pick(1, 6), pick(1, 6)};
    const std::int64_t taps = pick(1, 4);
    Example example{{x, pick(0, 1) == 0 ? Shape{x[2], taps} : Shape{x[2], 1, taps}}};
    const std::int64_t dilation = pick(1, 3);
    example.attributes.set("dilation", dilation);
    if (pick(0, 1) == 1) example.inputs.push_back({x[0], (taps - 1) * dilation, x[2]});
    return example;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("convolution", registry) { registry.add<CausalConvolution>("causal_convolution"); }
