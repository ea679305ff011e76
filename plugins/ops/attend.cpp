// Scaled dot-product attention. It works from global indices, so any rank may hold any heads.
#include <cmath>

#include "blas.hpp"
#include "heads.hpp"
#include "score_bias.hpp"
#include "vector_math.hpp"
#include "visibility.hpp"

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
  const AttentionInputs at(kernel.attributes);
  const Heads q(kernel.inputs[0], width);
  const Heads k(kernel.inputs[1], width);
  const Heads v(kernel.inputs[2], value_width);
  const Heads out(kernel.outputs[0], value_width);
  const Heads summary_k(kernel.inputs[at.summaries.value_or(1)], width);
  const Heads summary_v(kernel.inputs[at.summaries.value_or(1) + 1], value_width);
  const std::int64_t stride = kernel.attributes.integer("summaries", 0);
  const Shape rows = kernel.inputs[0].indices(1);
  const auto scale = static_cast<float>(kernel.attributes.real("scale", 1 / std::sqrt(static_cast<double>(width))));
  const Visibility visibility(kernel, first_position);
  const float* sinks = at.sinks ? kernel.inputs[*at.sinks].floats().data() : nullptr;
  const ScoreBias bias(kernel.attributes, at.table ? &kernel.inputs[*at.table] : nullptr, q.all);
  const std::int64_t heads = std::ssize(q.numbers);

  kernel.parallel(kernel.inputs[0].shape[0] * heads, [&](Range share) {
    std::vector<float> scores;
    for (std::int64_t item = share.begin; item < share.end; ++item) {
      const std::int64_t batch = item / heads;
      const std::int64_t head = item % heads;
      const std::int64_t key_head = std::ranges::find(k.numbers, q.numbers[head] / (q.all / k.all)) - k.numbers.begin();
      require(key_head < std::ssize(k.numbers), "a rank lacks the KV head of one of its query heads");
      for (std::int64_t first = 0; first < q.tokens; first += block) {
        const std::int64_t queries = std::min(block, q.tokens - first);
        Range span = visibility.reach(batch, rows[first]);
        std::int64_t summaries = 0;
        for (std::int64_t i = 0; i < queries; ++i) {
          const Range seen = visibility.reach(batch, rows[first + i]);
          span = {std::min(span.begin, seen.begin), std::max(span.end, seen.end)};
          summaries = std::max(summaries, visibility.summaries(rows[first + i]));
        }
        // A row has the scores of the keys in `span`, and then those of the summaries.
        const std::int64_t keys = span.size();
        const std::int64_t columns = keys + summaries;
        scores.resize(std::max(scores.size(), static_cast<std::size_t>(queries * columns)));
        const Matrix own{q.at(batch, first, head), q.stride()};
        multiply(queries, keys, width, own, {k.at(batch, span.begin, key_head), k.stride(), true}, scores.data(),
                 columns, scale);
        if (summaries > 0) {
          multiply(queries, summaries, width, own,
                   {summary_k.at(batch, stride - 1, key_head), stride * k.stride(), true}, scores.data() + keys,
                   columns, scale);
        }
        for (std::int64_t i = 0; i < queries; ++i) {
          const Query query{batch, first + i, rows[first + i], q.numbers[head]};
          const Range seen = visibility.reach(batch, query.token);
          float* all = scores.data() + i * columns;
          float* row = all + (seen.begin - span.begin);
          float* end = row + seen.size();
          bias.apply(row, seen, first_position + query.token, query.head, head);
          bool sees_any = visibility.hide_keys(row, seen, query);
          if (summaries > 0) {
            std::fill(end, all + keys, hidden);
            end = all + keys + visibility.summaries(query.token);
            sees_any |= visibility.hide_summaries(all + keys, query);
          }
          if (!sees_any) end = row;
          const Normaliser normaliser = softmax(row, end - row);
          if (sinks != nullptr) leave_to_sink(row, end - row, normaliser, sinks[head]);
          std::fill(all, row, 0.0F);
          std::fill(end, all + columns, 0.0F);
          if (sums != nullptr) sums[item * q.tokens + first + i] = normaliser.largest + std::log(normaliser.sum);
        }
        float* results = out.at(batch, first, head);
        multiply(queries, value_width, keys, {scores.data(), columns}, {v.at(batch, span.begin, key_head), v.stride()},
                 results, out.stride());
        if (summaries > 0) {
          multiply(queries, value_width, summaries, {scores.data() + keys, columns},
                   {summary_v.at(batch, stride - 1, key_head), stride * v.stride()}, results, out.stride(), 1, true);
        }
      }
    }
  });
}

/// The mean number of keys that a causal query sees, if it sees at most `most` of all `keys`.
double mean_seen(double most, double keys) {
  most = std::min(most, keys);
  return keys > 0 ? most - most * (most - 1) / (2 * keys) : 0;
}

constexpr int batch_factor = 0;
constexpr int token_factor = 1;
constexpr int head_factor = 2;

/// q, k and v are [batch, tokens, heads × head_dim]. Keys lie at their positions; queries start at the kernel's.
/// visibility.hpp has the further inputs, and says which keys a query sees. One that sees none yields zeros.
class Attention final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    const AttentionInputs at(attributes);
    const bool is_by_group = at.selected && *at.selected < inputs.size() && inputs[*at.selected].size() == 4;
    std::string rule = "batch token _q, batch _key _k, batch _key _v";
    if (at.summaries) rule += ", batch _key _k, batch _key _v";
    if (at.selected) rule += is_by_group ? ", batch token _groups _chosen" : ", batch token _chosen";
    if (at.segments) rule += ", _rows _tokens";
    if (at.sinks) rule += ", _h";
    if (at.table) rule += ", _buckets _h";
    // For its checks of the shapes.
    Signature signature = factors(rule + " -> batch token _q", inputs);
    const std::int64_t width = attributes.at("head_dim").as_count();
    const std::int64_t queries = inputs[0][2] / width;
    const std::int64_t keys = inputs[1][2] / width;
    require(keys > 0 && queries * width == inputs[0][2] && keys * width == inputs[1][2] && queries % keys == 0 &&
                inputs[2][2] % keys == 0,
            "the operands do not consist of whole groups of heads");
    signature.outputs[0].shape[2] = inputs[2][2] / keys * queries;
    signature.inputs[0].dims = signature.outputs[0].dims = {{batch_factor}, {token_factor}, {head_factor, queries}};
    signature.inputs[1].dims = signature.inputs[2].dims = {{batch_factor}, {}, {head_factor, keys, true}};
    const auto require_leading = [&](std::size_t i, std::size_t like) {
      require(inputs[i][0] == inputs[like][0] && inputs[i][1] == inputs[like][1],
              "the operands differ in their batch or their tokens");
    };
    if (at.summaries) {
      for (const std::size_t i : {0U, 1U}) {
        require(inputs[*at.summaries + i] == inputs[1 + i], "summaries must have the shapes of the keys and values");
        signature.inputs[*at.summaries + i].dims = signature.inputs[1].dims;
      }
    }
    if (at.selected) {
      require_leading(*at.selected, 0);
      auto& dims = signature.inputs[*at.selected].dims = {{batch_factor}, {token_factor}, {}};
      const std::int64_t groups = is_by_group ? inputs[*at.selected][2] : 1;
      require(groups > 0 && queries % groups == 0, "the query heads do not form the groups that keys are selected for");
      if (is_by_group) dims.insert(dims.begin() + 2, {head_factor, groups, true});
    }
    if (at.segments) {
      const Shape& ids = inputs[*at.segments];
      require((ids[0] == 1 || ids[0] == inputs[0][0]) && ids[1] == inputs[0][1], "each token needs a segment's id");
      require(attributes["segments"] == Data("also") || inputs[1][1] == ids[1],
              "with `segments = 'only'` the keys must be those of the queries' own tokens");
      signature.inputs[*at.segments].dims = {{batch_factor}, {}};
    }
    for (const std::optional<std::size_t>& i : {at.sinks, at.table}) {
      if (!i) continue;
      require(inputs[*i].back() == queries, "sinks and biases must be given for each query head");
      signature.inputs[*i].dims.back() = {head_factor, queries};
    }
    require(!at.table || (inputs.back()[0] >= 4 &&
                          attributes["max_distance"].as_int() > inputs.back()[0] / (attributes.flag("causal") ? 2 : 4)),
            "there must be at least 4 buckets, and `max_distance` must lie past the exact ones");
    require(!at.summaries || (!at.table && attributes.real("alibi", 0) == 0 && attributes.real("softcap", 0) == 0),
            "summaries cannot have a bias by distance, or a cap");
    for (const char* key : {"chunk", "block"}) {
      if (attributes.has(key)) attributes[key].as_count();
    }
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
    const Data& attributes = kernel.attributes;
    const AttentionInputs at(attributes);
    const bool causal = attributes.flag("causal");
    const std::int64_t window = attributes.integer("window", 0);
    const std::int64_t chunk = attributes.integer("chunk", 0);
    Cost cost = Op::cost(kernel);
    cost.window = chunk > 0 && (window <= 0 || chunk < window) ? chunk : window;
    // A sparse kernel reads only the keys that are selected.
    const double chosen =
        at.selected ? real(kernel.inputs[*at.selected].shape.back()) * attributes.real("block", 1) : keys;
    const double span = chunk > 0 ? std::min(real(chunk), keys) : keys;
    const double most = std::min(window > 0 ? real(window) * (causal ? 1 : 2) : keys, at.summaries ? keys : chosen);
    double seen = causal ? mean_seen(most, span) : std::min(most, span);
    const double summaries = at.summaries ? keys / attributes["summaries"].as_real() : 0;
    seen += mean_seen(chosen, summaries);
    cost.flops = 2 * seen * real(count(q.shape) + count(kernel.outputs[0].shape));
    cost.scores = (keys + summaries) * real(count(q.shape) / attributes.at("head_dim").as_int());
    cost.kept = {0, 1, 2, kernel.inputs.size()};
    // Most rows of the summaries are empty, and no query's is.
    if (at.summaries) cost.fill = 1;
    if (at.selected) cost.kept.push_back(*at.selected);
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
    example.attributes.set("window", pick(0, 3));
    if (pick(0, 2) == 0) example.attributes.set("chunk", pick(1, 3));
    const bool has_summaries = pick(0, 3) == 0;
    if (has_summaries) {
      for (const char* key : {"alibi", "softcap"}) example.attributes.set(key, 0);
      example.attributes.set("summaries", pick(1, 3));
      example.inputs.insert(example.inputs.end(), {example.inputs[1], example.inputs[2]});
    }
    if (example.attributes.set("selected", pick(0, 2) == 0).as_bool()) {
      example.attributes.set("block", pick(1, 2));
      example.ids[example.inputs.size()] = tokens;
      example.inputs.push_back(pick(0, 1) == 1 ? Shape{batch, tokens, keys, 2} : Shape{batch, tokens, 3});
    }
    if (pick(0, 2) == 0) {
      example.attributes.set("segments", pick(0, 1) == 1 ? "only" : "also");
      example.ids[example.inputs.size()] = 3;
      example.inputs.push_back({pick(0, 1) == 1 ? batch : 1, tokens});
    }
    if (example.attributes.set("sinks", pick(0, 1) == 1).as_bool()) example.inputs.push_back({queries});
    if (!has_summaries && pick(0, 1) == 1) {
      example.attributes.set("max_distance", 5);
      example.inputs.push_back({4, queries});
    }
    return example;
  }
};

/// q, k and v are [batch, tokens, heads, head_dim], and the last query sees the last key. Also yields the log-sum-exp.
class FlashAttention final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(AttentionInputs(attributes).count == 3, "it takes only q, k and v");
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
