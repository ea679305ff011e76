// Compressed keys and values: each group of consecutive tokens is pooled into one row.
#include <cmath>
#include <shardwright/checked.hpp>

#include "timeline.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

struct Pooling {
  std::int64_t group;
  /// How many groups a row draws on: its own, and with `overlap` the one before.
  std::int64_t spans;
  bool is_gated;
  /// Of a result's row.
  std::int64_t width;

  Pooling(const Data& attributes, std::size_t inputs, std::int64_t features)
      : group(attributes.at("group").as_count()),
        spans(attributes.flag("overlap") ? 2 : 1),
        is_gated(inputs == 3),
        width(features / spans / (is_gated ? 2 : 1)) {}

  std::int64_t past() const { return checked_multiply(group, spans); }
};

/// x [batch, tokens, features], the rows before it → the pooled rows, and the history for the next step.
/// A group's row lies at its last token, so that a cache can keep it; all other rows are zeros. It is the group's mean.
/// With a third input, a bias for each place in a group, the second half of x holds logits, and a softmax over the
/// tokens weighs each feature. With `overlap`, values and logits are twice as wide: the first half of each counts
/// towards the next group's row.
class PoolGroups final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    Signature signature = factors(std::string("b _time _x, b _past _x") +
                                      (inputs.size() == 3 ? ", _place _logit" : "") + " -> b _time _x, b _past _x",
                                  inputs);
    const Pooling p(attributes, inputs.size(), inputs[0][2]);
    require(p.width > 0 && p.width * p.spans * (p.is_gated ? 2 : 1) == inputs[0][2],
            "the features cannot be parted equally into values and logits for each group that they count towards");
    require(inputs[1][1] == p.past(), "the history must have a row for each token that is pooled into one");
    require(!p.is_gated || inputs[2] == Shape{p.group, p.width * p.spans},
            "the bias must have a row of logits for each place in a group");
    signature.outputs[0].shape[2] = p.width;
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const std::int64_t batches = kernel.inputs[0].shape[0];
    const std::int64_t tokens = kernel.inputs[0].shape[1];
    const std::int64_t features = kernel.inputs[0].shape[2];
    const Pooling p(kernel.attributes, kernel.inputs.size(), features);
    const Timeline x(kernel.inputs[0], &kernel.inputs[1]);
    const float* bias = p.is_gated ? kernel.inputs[2].floats().data() : nullptr;
    const std::span<float> pooled = kernel.outputs[0].floats();
    std::ranges::fill(pooled, 0.0F);
    for_rows(kernel, batches * tokens, features, [&](std::int64_t r) {
      const std::int64_t seen = kernel.position + r % tokens + 1;
      if (seen % p.group != 0) return;
      // The first group has none before it.
      const std::int64_t taken = std::min(seen, p.past());
      std::vector<const float*> values;
      std::vector<const float*> biases;
      for (std::int64_t place = p.past() - taken; place < p.past(); ++place) {
        const std::int64_t half = place / p.group * p.width;
        values.push_back(x.row(r / tokens, r % tokens + 1 - p.past() + place) + half);
        if (p.is_gated) biases.push_back(bias + place % p.group * p.spans * p.width + half);
      }
      pool(values, biases, features / 2, pooled.subspan(r * p.width, p.width));
    });
    x.write_history(kernel.outputs[1]);
  }

  Cost cost(const Kernel& kernel) const override {
    Cost cost = Op::cost(kernel);
    cost.kept = {0};
    cost.fill = 1 / kernel.attributes.at("group").as_real();
    return cost;
  }

  Example example(const Pick& pick) const override {
    const std::int64_t group = pick(1, 3);
    const std::int64_t spans = pick(1, 2);
    const std::int64_t width = spans * pick(1, 3);
    const bool is_gated = pick(0, 1) == 1;
    const Shape x{pick(1, 4), pick(1, 7), is_gated ? 2 * width : width};
    Example example{{x, {x[0], group * spans, x[2]}}, {{"group", group}, {"overlap", spans == 2}}};
    if (is_gated) example.inputs.push_back({group, width});
    return example;
  }

 private:
  /// Each value's logit lies `apart` elements after it. With no biases there are no logits.
  static void pool(const std::vector<const float*>& values, const std::vector<const float*>& biases, std::int64_t apart,
                   std::span<float> out) {
    for (std::int64_t c = 0; c < std::ssize(out); ++c) {
      const auto logit = [&](std::size_t i) { return biases.empty() ? 0 : values[i][apart + c] + biases[i][c]; };
      float largest = logit(0);
      for (std::size_t i = 1; i < values.size(); ++i) largest = std::max(largest, logit(i));
      float sum = 0;
      for (std::size_t i = 0; i < values.size(); ++i) {
        const float weight = std::exp(logit(i) - largest);
        out[c] += weight * values[i][c];
        sum += weight;
      }
      out[c] /= sum;
    }
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("pool_groups", registry) { registry.add<PoolGroups>("pool_groups"); }
