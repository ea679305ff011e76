// A recurrence with one number for each channel, which keeps its variance as it decays (De et al., 2024):
//   memory = a × memory + sqrt(1 - a²) × x,  where a = exp(log_decay). A sequence's first token is taken in whole.
#include <cmath>

#include "shapes.hpp"
#include "vector_math.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

VECTORISED void advance(const float* x, const float* log_decays, float* memory, std::int64_t channels) {
  for (std::int64_t c = 0; c < channels; ++c) {
    const float room = 1 - exponential(2 * log_decays[c]);
    memory[c] = exponential(log_decays[c]) * memory[c] + std::sqrt(room < 0 ? 0 : room) * x[c];
  }
}

/// x, log_decay, memory → the memory after each token, and after the last
class LinearRecurrence final : public Op {
 public:
  LinearRecurrence() : Op("b _t c, b _t c, b c -> b _t c, b c") {}

  void compute(const Kernel& kernel) const override {
    constexpr std::int64_t band = 256;
    const Shape& shape = kernel.inputs[0].shape;
    const std::int64_t bands = (shape[2] + band - 1) / band;
    const float* x = kernel.inputs[0].floats().data();
    const float* log_decays = kernel.inputs[1].floats().data();
    float* y = kernel.outputs[0].floats().data();
    float* memories = kernel.outputs[1].floats().data();
    std::ranges::copy(kernel.inputs[2].floats(), memories);
    for_rows(kernel, shape[0] * bands, shape[1] * band, [&](std::int64_t item) {
      const std::int64_t first = item % bands * band;
      const std::int64_t channels = std::min(band, shape[2] - first);
      float* memory = memories + item / bands * shape[2] + first;
      for (std::int64_t t = 0; t < shape[1]; ++t) {
        const std::int64_t at = (item / bands * shape[1] + t) * shape[2] + first;
        if (kernel.position + t == 0) {
          std::copy_n(x + at, channels, memory);
        } else {
          advance(x + at, log_decays + at, memory, channels);
        }
        std::copy_n(memory, channels, y + at);
      }
    });
  }

  Cost cost(const Kernel& kernel) const override { return {.elements = Op::cost(kernel).elements, .kept = {0, 1}}; }
};

}  // namespace

SHARDWRIGHT_PLUGIN("linear_recurrence", registry) { registry.add<LinearRecurrence>("linear_recurrence"); }
