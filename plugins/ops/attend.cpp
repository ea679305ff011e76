// Scaled dot-product attention. It works from global indices, so any rank may hold any heads.
#include <cmath>

#include "blas.hpp"
#include "heads.hpp"
#include "score_bias.hpp"
#include "vector_math.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// A sink is one more score in the softmax, with no value behind it.
void leave_to_sink(float* weights, std::int64_t size, Normaliser normaliser, float sink) {
  const float rest = normaliser.sum / (normaliser.sum + std::exp(sink - normaliser.largest));
  for (std::int64_t i = 0; i < size; ++i) weights[i] *= rest;
}

/// `first_position` is that of the first query among the keys. Writes each row's log-sum-exp if `sums` is not null.
void attend(const Kernel& kernel, std::int64_t width, std::int64_t value_width, std::int64_t first_position,
            float* sums) {
  constexpr std::int64_t block = 64;
  const Heads q(kernel.inputs[0], width);
  const Heads k(kernel.inputs[1], width);
  const Heads v(kernel.inputs[2], value_width);
  const Heads out(kernel.outputs[0], value_width);
  const Shape rows = kernel.inputs[0].indices(1);
  const bool causal = kernel.attributes.flag("causal");
  const auto scale = static_cast<float>(kernel.attributes.real("scale", 1 / std::sqrt(static_cast<double>(width))));
  const std::int64_t window = kernel.attributes.integer("window", 0);
  const auto visible = [&](std::int64_t row) {
    const std::int64_t end = causal ? std::clamp<std::int64_t>(first_position + rows[row] + 1, 0, k.tokens) : k.tokens;
    return Range{window > 0 ? std::max<std::int64_t>(0, end - window) : 0, end};
  };
  const float* sinks = kernel.attributes.flag("sinks") ? kernel.inputs[3].floats().data() : nullptr;
  const ScoreBias bias(kernel.attributes, kernel.attributes.has("max_distance") ? &kernel.inputs.back() : nullptr,
                       q.all);
  const std::int64_t heads = std::ssize(q.numbers);

  kernel.parallel(kernel.inputs[0].shape[0] * heads, [&](Range share) {
    std::vector<float> scores(static_cast<std::size_t>(std::min(block, q.tokens) * k.tokens));
    for (std::int64_t item = share.begin; item < share.end; ++item) {
      const std::int64_t batch = item / heads;
      const std::int64_t head = item % heads;
      const std::int64_t key_head = std::ranges::find(k.numbers, q.numbers[head] / (q.all / k.all)) - k.numbers.begin();
      require(key_head < std::ssize(k.numbers), "a rank lacks the KV head of one of its query heads");
      for (std::int64_t first = 0; first < q.tokens; first += block) {
        const std::int64_t queries = std::min(block, q.tokens - first);
        const std::int64_t start = visible(first).begin;
        const std::int64_t keys = visible(first + queries - 1).end - start;
        multiply(queries, keys, width, {q.at(batch, first, head), q.stride()},
                 {k.at(batch, start, key_head), k.stride(), true}, scores.data(), keys, scale);
        for (std::int64_t i = 0; i < queries; ++i) {
          const Range seen = visible(first + i);
          float* all = scores.data() + i * keys;
          float* row = all + (seen.begin - start);
          bias.apply(row, seen, first_position + rows[first + i], q.numbers[head], head);
          const Normaliser normaliser = softmax(row, seen.size());
          if (sinks != nullptr) leave_to_sink(row, seen.size(), normaliser, sinks[head]);
          std::fill(all, row, 0.0F);
          std::fill(row + seen.size(), all + keys, 0.0F);
          if (sums != nullptr) sums[item * q.tokens + first + i] = normaliser.largest + std::log(normaliser.sum);
        }
        multiply(queries, value_width, keys, {scores.data(), keys}, {v.at(batch, start, key_head), v.stride()},
                 out.at(batch, first, head), out.stride());
      }
    }
  });
}

constexpr int batch_factor = 0;
constexpr int token_factor = 1;
constexpr int head_factor = 2;

/// q, k and v are [batch, tokens, heads × head_dim]. Keys lie at their positions; queries start at the kernel's.
/// With `sinks` a fourth input has one for each head. With `max_distance` the last is a bias for [buckets, heads].
class Attention final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    const bool has_table = attributes.has("max_distance");
    // For its checks of the shapes.
    Signature signature =
        factors(std::string("batch token _q, batch _key _k, batch _key _v") + (attributes.flag("sinks") ? ", _h" : "") +
                    (has_table ? ", _buckets _h" : "") + " -> batch token _q",
                inputs);
    const std::int64_t width = attributes.at("head_dim").as_count();
    const std::int64_t queries = inputs[0][2] / width;
    const std::int64_t keys = inputs[1][2] / width;
    require(keys > 0 && queries * width == inputs[0][2] && keys * width == inputs[1][2] && queries % keys == 0 &&
                inputs[2][2] % keys == 0,
            "the operands do not consist of whole groups of heads");
    signature.outputs[0].shape[2] = inputs[2][2] / keys * queries;
    signature.inputs[0].dims = signature.outputs[0].dims = {{batch_factor}, {token_factor}, {head_factor, queries}};
    signature.inputs[1].dims = signature.inputs[2].dims = {{batch_factor}, {}, {head_factor, keys, true}};
    for (std::size_t i = 3; i < inputs.size(); ++i) {
      require(inputs[i].back() == queries, "sinks and biases must be given for each query head");
      signature.inputs[i].dims.back() = {head_factor, queries};
    }
    require(!has_table || (inputs.back()[0] >= 4 && attributes["max_distance"].as_int() >
                                                        inputs.back()[0] / (attributes.flag("causal") ? 2 : 4)),
            "there must be at least 4 buckets, and `max_distance` must lie past the exact ones");
    require(attributes.integer("window", 0) == 0 || attributes.flag("causal"),
            "only causal attention can have a window");
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const std::int64_t width = kernel.attributes.at("head_dim").as_int();
    attend(kernel, width, kernel.inputs[2].global_shape[2] * width / kernel.inputs[1].global_shape[2], kernel.position,
           nullptr);
  }

  Cost cost(const Kernel& kernel) const override {
    const Array& q = kernel.inputs[0];
    const auto real = [](std::int64_t size) { return static_cast<double>(size); };
    const double keys = real(kernel.inputs[1].shape[1]);
    Cost cost = Op::cost(kernel);
    cost.window = kernel.attributes.integer("window", 0);
    // The mean number of keys that a query sees.
    const double reach = cost.window > 0 ? std::min(real(cost.window), keys) : keys;
    const double seen = kernel.attributes.flag("causal") ? reach - reach * (reach - 1) / (2 * keys) : keys;
    cost.flops = 2 * seen * real(count(q.shape) + count(kernel.outputs[0].shape));
    cost.scores = keys * real(count(q.shape) / kernel.attributes.at("head_dim").as_int());
    cost.kept = {0, 1, 2, kernel.inputs.size()};
    return cost;
  }

  Example example(const Pick& pick) const override {
    const std::int64_t batch = pick(1, 3);
    const std::int64_t tokens = pick(1, 6);
    const std::int64_t width = pick(1, 3);
    const std::int64_t keys = pick(1, 4);
    const std::int64_t queries = keys * pick(1, 3);
    Example example{
        {{batch, tokens, queries * width}, {batch, tokens, keys * width}, {batch, tokens, keys * pick(1, 3)}},
        {{"head_dim", width}, {"causal", pick(0, 1) == 1}, {"alibi", pick(0, 1)}, {"softcap", pick(0, 1)}}};
    if (example.attributes.flag("causal")) example.attributes.set("window", pick(0, 3));
    if (example.attributes.set("sinks", pick(0, 1) == 1).as_bool()) example.inputs.push_back({queries});
    if (pick(0, 1) == 1) {
      example.attributes.set("max_distance", 5);
      example.inputs.push_back({4, queries});
    }
    return example;
  }
};

/// q, k and v are [batch, tokens, heads, head_dim], and the last query sees the last key. Also yields the log-sum-exp.
class FlashAttention final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& /*attributes*/) const override {
    Signature signature = factors("b _s _h _d, b _t _g _d, b _t _g _e -> b _s _h _e, b _h _s", inputs);
    require(inputs[1][2] > 0 && inputs[0][2] % inputs[1][2] == 0, "the query heads do not form whole groups");
    signature.inputs[0].dims[2] = signature.outputs[0].dims[2] =
        signature.outputs[1].dims[1] = {head_factor, inputs[0][2]};
    signature.inputs[1].dims[2] = signature.inputs[2].dims[2] = {head_factor, inputs[1][2], true};
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    attend(kernel, kernel.inputs[0].shape[3], kernel.inputs[2].shape[3],
           kernel.inputs[1].shape[1] - kernel.inputs[0].shape[1], kernel.outputs[1].floats().data());
  }

  Backward backward(std::size_t /*inputs*/) const override { return {.saved = {0, 1, 2, 3, 4}, .produced = {0, 1, 2}}; }

  std::vector<Shape> input_shapes(const std::vector<Shape>& saved, const Shape& /*incoming*/,
                                  const Data& /*attributes*/) const override {
    require(saved.size() == 5, "it saves q, k, v, the output and the log-sum-exp");
    return {saved[0], saved[1], saved[2]};
  }

  Example example(const Pick& pick) const override {
    const Shape keys{pick(1, 3), pick(3, 6), pick(1, 4), pick(1, 3)};
    return {{{keys[0], pick(1, 3), keys[2] * pick(1, 3), keys[3]}, keys, keys}, {{"causal", pick(0, 1) == 1}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("attend", registry) {
  registry.add<Attention>("attention");
  registry.add<FlashAttention>("flash_attention");
}
