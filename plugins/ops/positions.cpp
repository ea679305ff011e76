// The positions of tokens, and what is computed from them. Rotary embeddings are in rotary.cpp.
#include <cmath>

#include "shapes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// Counts from `offset`. With `padding_id`, as in RoBERTa, padding takes that number and is not counted.
/// A second input, [batch, 1], is how much padding came before. A second result is then how much there is so far.
class Positions final : public Op {
 public:
  Positions() : Op("bs->bs") {}

  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    const char* rule = inputs.size() == 2 ? "b_s,b_c->b_s,b_c" : attributes.has("padding_id") ? "b_s->b_s" : "bs->bs";
    Signature signature = factors(rule, inputs);
    require(inputs.size() == 1 || inputs[1][1] == 1, "each sequence has one count of padding");
    signature.outputs[0].dtype = DType::i64;
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const std::vector<std::int64_t> indices = kernel.outputs[0].indices(1);
    const std::span<std::int64_t> out = kernel.outputs[0].integers();
    const std::int64_t first = kernel.position + kernel.attributes.integer("offset", 0);
    const std::int64_t padding = kernel.attributes.integer("padding_id", -1);
    const bool has_count = kernel.inputs.size() == 2;
    for (std::int64_t batch = 0, i = 0; batch < kernel.outputs[0].shape[0]; ++batch) {
      std::int64_t skipped = has_count ? std::llround(kernel.inputs[1].floats()[batch]) : 0;
      for (const std::int64_t index : indices) {
        const bool is_padding = padding >= 0 && kernel.inputs[0].integers()[i] == padding;
        out[i++] = is_padding ? padding : first + index - skipped;
        skipped += is_padding ? 1 : 0;
      }
      if (has_count) kernel.outputs[1].floats()[batch] = static_cast<float>(skipped);
    }
  }
};

/// Positions → a row of `width` for each: the sines of position / `base`^(i / `steps`), then the cosines. The position
/// `zero_at` has zeros.
class Sinusoids final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    attributes.allow_only({"width", "base", "steps", "zero_at"});
    require(inputs.size() == 1, "it takes one input");
    const std::int64_t width = attributes.at("width").as_count();
    require(width % 2 == 0 && width <= 1 << 24, "`width` must be even, and at most 2^24");
    require(attributes.real("steps", 1) > 0 && attributes.real("base", 1) > 0, "`steps` and `base` must be above 0");
    Signature signature{{by_position(inputs[0])}, {by_position(inputs[0])}};
    signature.outputs[0].shape.push_back(width);
    signature.outputs[0].dims.emplace_back();
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const Data& attributes = kernel.attributes;
    const std::int64_t half = kernel.outputs[0].shape.back() / 2;
    const double steps = attributes.real("steps", static_cast<double>(half));
    std::vector<double> frequencies;
    for (std::int64_t i = 0; i < half; ++i)
      frequencies.push_back(std::pow(attributes.real("base", 10000), -static_cast<double>(i) / steps));
    const std::span<std::int64_t> positions = kernel.inputs[0].integers();
    const std::int64_t zero_at = attributes.integer("zero_at", -1);
    for_rows(kernel, std::ssize(positions), 2 * half, [&](std::int64_t token) {
      float* row = kernel.outputs[0].floats().data() + token * 2 * half;
      for (std::int64_t i = 0; i < half; ++i) {
        const double angle = static_cast<double>(positions[token]) * frequencies[i];
        row[i] = static_cast<float>(std::sin(angle));
        row[half + i] = static_cast<float>(std::cos(angle));
      }
      if (positions[token] == zero_at) std::fill_n(row, 2 * half, 0.0F);
    });
  }

  Example example(const Pick& pick) const override {
    return {{random_shape(pick, 1, 2)}, {{"width", 2 * pick(1, 4)}, {"zero_at", pick(0, 3)}}, {{0, 9}}};
  }
};

/// Multiplies each token by 1 + `beta` × log(1 + the whole `period`s in its position + `offset`), which sharpens
/// attention over long sequences. With `power` the factor is (1 + (position + `offset`) / `period`) ^ `beta`.
class PositionScale final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    attributes.at("beta").as_real();
    require(attributes.at("period").as_real() > 0 && attributes.real("offset", 0) >= 0,
            "`period` must be above 0, and `offset` not below");
    return factors("bsh->bsh", inputs);
  }

  void compute(const Kernel& kernel) const override {
    const Data& attributes = kernel.attributes;
    const Shape tokens = kernel.inputs[0].indices(1);
    const std::int64_t width = kernel.inputs[0].shape[2];
    const float* in = kernel.inputs[0].floats().data();
    float* out = kernel.outputs[0].floats().data();
    for_rows(kernel, kernel.inputs[0].shape[0] * std::ssize(tokens), width, [&](std::int64_t row) {
      const double position =
          static_cast<double>(kernel.position + tokens[row % std::ssize(tokens)]) + attributes.real("offset", 0);
      const double periods = position / attributes["period"].as_real();
      const double beta = attributes["beta"].as_real();
      const auto gain = static_cast<float>(attributes.flag("power") ? std::pow(1 + periods, beta)
                                                                    : 1 + beta * std::log1p(std::floor(periods)));
      for (std::int64_t i = row * width; i < (row + 1) * width; ++i) out[i] = gain * in[i];
    });
  }

  Cost cost(const Kernel& kernel) const override { return {.elements = Op::cost(kernel).elements}; }

  Example example(const Pick& pick) const override {
    return {{{pick(1, 3), pick(1, 7), pick(1, 6)}}, {{"beta", 0.5}, {"period", pick(1, 3)}, {"offset", pick(0, 1)}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("positions", registry) {
  registry.add<Positions>("positions");
  registry.add<Sinusoids>("sinusoids");
  registry.add<PositionScale>("position_scale");
}
