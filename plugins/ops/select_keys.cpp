// The indexer of sparse attention: small heads score the keys so far, and the best ones are selected.
#include <cmath>

#include "blas.hpp"
#include "heads.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

struct Options {
  std::int64_t width;
  std::int64_t top_k;
  /// Each of so many stretches of heads selects on its own.
  std::int64_t groups;
  /// Only the last row of each stretch of so many tokens is a key, which stands for them all.
  std::int64_t stride;
  /// So many keys are selected together, by the best score among them.
  std::int64_t block;
  /// The last blocks that are always among the `top_k`.
  std::int64_t local_blocks;
  /// Whether one more id names the stretch that is not complete yet.
  bool tail;
  bool rectify;

  explicit Options(const Data& attributes)
      : width(attributes.at("head_dim").as_count()),
        top_k(attributes.at("top_k").as_count()),
        groups(attributes.has("groups") ? attributes["groups"].as_count() : 1),
        stride(attributes.has("stride") ? attributes["stride"].as_count() : 1),
        block(attributes.has("block") ? attributes["block"].as_count() : 1),
        local_blocks(attributes.has("local_blocks") ? attributes["local_blocks"].as_count(0) : 0),
        tail(attributes.flag("tail")),
        rectify(attributes.flag("rectify", true)) {
    require(stride == 1 || block == 1, "keys that have a `stride` cannot form a `block`");
  }

  std::int64_t blocks_of(std::int64_t keys) const { return keys == 0 ? 0 : (keys - 1) / block + 1; }
};

/// Fills `ids` with the best blocks, the best first, and then with -1. Among equals the earliest wins.
void choose(std::span<const float> scores, const Options& options, std::span<std::int64_t> ids) {
  std::vector<float> merits(options.blocks_of(std::ssize(scores)), -HUGE_VALF);
  for (std::int64_t key = 0; key < std::ssize(scores); ++key) {
    float& merit = merits[key / options.block];
    merit = std::max(merit, std::isnan(scores[key]) ? HUGE_VALF : scores[key]);
  }
  std::fill(merits.end() - std::min(options.local_blocks, std::ssize(merits)), merits.end(), HUGE_VALF);
  Shape order(merits.size());
  std::iota(order.begin(), order.end(), 0);
  const auto end = std::ranges::partial_sort_copy(order, ids, [&](std::int64_t a, std::int64_t b) {
                     return merits[a] > merits[b] || (merits[a] == merits[b] && a < b);
                   }).out;
  std::fill(end, ids.end(), -1);
}

/// q is [batch, tokens, heads × head_dim], and k is one head, with keys at their positions. A key's score is the sum
/// over the heads of relu(q · k), each times its weight if a third input has those. Yields the ids that attention
/// takes as `selected`: [batch, tokens, top_k], or with `groups` [batch, tokens, groups, top_k].
class SelectKeys final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    const Options options(attributes);
    Signature signature =
        factors(inputs.size() == 3 ? "b t _q, b _key _k, b t _heads -> b t _q" : "b t _q, b _key _k -> b t _q", inputs);
    const Shape& q = inputs[0];
    const std::int64_t heads = q[2] / options.width;
    require(heads > 0 && heads * options.width == q[2] && heads % options.groups == 0 && inputs[1][2] == options.width,
            "the queries must consist of whole groups of heads, and the keys of one head");
    require(inputs[1][0] == q[0] && (inputs.size() == 2 || inputs[2] == Shape{q[0], q[1], heads}),
            "each sequence needs its keys, and each head of each token its weight");
    const Signature::Use by_group = attributes.has("groups") ? Signature::Use{2, options.groups} : Signature::Use{};
    for (Signature::Tensor& input : signature.inputs) input.dims = {{0}, {1}, by_group};
    signature.inputs[1].dims = {{0}, {}, {}};
    const std::int64_t most = std::max<std::int64_t>(1, options.blocks_of(inputs[1][1] / options.stride));
    const std::int64_t size = std::min(options.top_k, most) + (options.tail ? 1 : 0);
    signature.outputs[0] = attributes.has("groups")
                               ? Signature::Tensor{{q[0], q[1], options.groups, size}, {{0}, {1}, by_group, {}}}
                               : Signature::Tensor{{q[0], q[1], size}, {{0}, {1}, {}}};
    signature.outputs[0].dtype = DType::i64;
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const Options options(kernel.attributes);
    const Heads q(kernel.inputs[0], options.width);
    const Heads k(kernel.inputs[1], options.width);
    const float* weights = kernel.inputs.size() == 3 ? kernel.inputs[2].floats().data() : nullptr;
    const Shape tokens = kernel.inputs[0].indices(1);
    const std::int64_t heads = std::ssize(q.numbers);
    const std::int64_t together = q.all / options.groups;
    const std::int64_t size = kernel.outputs[0].shape.back();
    for_rows(kernel, kernel.inputs[0].shape[0] * q.tokens, q.stride() * (k.tokens + 1), [&](std::int64_t row) {
      const std::int64_t batch = row / q.tokens;
      const std::int64_t length = std::min(kernel.position + tokens[row % q.tokens] + 1, k.tokens);
      const std::int64_t keys = length / options.stride;
      std::vector<float> products(heads * keys);
      if (keys > 0) {
        multiply(heads, keys, options.width, {q.at(batch, row % q.tokens, 0), options.width},
                 {k.at(batch, options.stride - 1, 0), options.stride * options.width, true}, products.data(), keys);
      }
      const float least = options.rectify ? 0 : -HUGE_VALF;
      for (std::int64_t first = 0; first < heads; first += together) {
        std::vector<float> scores(keys);
        for (std::int64_t head = first; head < first + together; ++head) {
          const float weight = weights == nullptr ? 1 : weights[row * heads + head];
          for (std::int64_t key = 0; key < keys; ++key)
            scores[key] += weight * std::max(products[head * keys + key], least);
        }
        const auto ids = kernel.outputs[0].integers().subspan((row * heads + first) / together * size, size);
        choose(scores, options, ids.first(options.tail ? size - 1 : size));
        if (options.tail) ids.back() = length % options.stride == 0 ? -1 : keys;
      }
    });
  }

  /// No gradient passes through a selection, so nothing is kept.
  Cost cost(const Kernel& kernel) const override {
    const Options options(kernel.attributes);
    const std::int64_t keys = std::max<std::int64_t>(1, kernel.inputs[1].shape[1] / options.stride);
    const auto queries = static_cast<double>(count(kernel.inputs[0].shape));
    return {.flops = queries * static_cast<double>(keys + 1),
            .elements = Op::cost(kernel).elements,
            .scores = queries / static_cast<double>(options.width) * static_cast<double>(keys),
            .fill = 1,
            // An engine keeps only the rows that are keys.
            .window = options.stride > 1 ? keys : 0};
  }

  Example example(const Pick& pick) const override {
    const std::int64_t batch = pick(1, 3);
    const std::int64_t tokens = pick(1, 7);
    const std::int64_t groups = pick(1, 4);
    const std::int64_t heads = groups * pick(1, 2);
    Example example{{{batch, tokens, heads * 3}, {batch, tokens, 3}},
                    {{"head_dim", 3}, {"top_k", pick(1, 3)}, {"local_blocks", pick(0, 1)}}};
    example.attributes.set(pick(0, 1) == 1 ? "stride" : "block", pick(1, 3));
    for (const char* flag : {"tail", "rectify"}) example.attributes.set(flag, pick(0, 1) == 1);
    if (pick(0, 1) == 1) example.attributes.set("groups", groups);
    if (pick(0, 1) == 1) example.inputs.push_back({batch, tokens, heads});
    return example;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("select_keys", registry) { registry.add<SelectKeys>("select_keys"); }
