// The recurrence of selective state-space models. Each head has a memory [width, size]. For each token,
//   memory = exp(step × rate) × memory + step × x ⊗ write,    y = memory · read + skip × x
#include "shapes.hpp"
#include "vector_math.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

enum Input : std::uint8_t { values, steps, rates, writes, reads, skips, memories };

/// One head of one sequence, at its first token.
struct Head {
  const float* x;
  const float* step;
  const float* rate;
  const float* write;
  const float* read;
  float skip;
  float* memory;
  float* y;
};

struct Sizes {
  std::int64_t heads;
  std::int64_t width;
  std::int64_t size;
  /// From one token's `write` to the next's.
  std::int64_t group_stride;
  /// 1, or `size` if each column of the memory decays at its own rate.
  std::int64_t rates;
};

/// Smaller shares add nothing, and would slow the products by turning subnormal.
[[gnu::always_inline]] inline float kept_share(float exponent) {
  const float share = exponential(exponent);
  return exponent < -60.0F ? 0.0F : share;
}

/// `decays` is room for `size` floats.
VECTORISED void advance(const Head& head, const Sizes& sizes, Range tokens, float* decays) {
  const std::int64_t size = sizes.size;
  for (std::int64_t t = tokens.begin; t < tokens.end; ++t) {
    const float step = head.step[t * sizes.heads];
    const float* write = head.write + t * sizes.group_stride;
    const float* read = head.read + t * sizes.group_stride;
    if (sizes.rates == 1) {
      std::fill_n(decays, size, kept_share(step * head.rate[0]));
    } else {
#pragma omp simd
      for (std::int64_t n = 0; n < size; ++n) decays[n] = kept_share(step * head.rate[n]);
    }
    for (std::int64_t w = 0; w < sizes.width; ++w) {
      const std::int64_t at = t * sizes.heads * sizes.width + w;
      const float taken = step * head.x[at];
      float* row = head.memory + w * size;
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (std::int64_t n = 0; n < size; ++n) {
        const float kept = decays[n] * row[n] + taken * write[n];
        row[n] = kept;
        sum += kept * read[n];
      }
      head.y[at] = sum + head.skip * head.x[at];
    }
  }
}

/// x [batch, time, heads × width], step [batch, time, heads], rate [heads] or [heads, size], write and read
/// [batch, time, groups × size], skip [heads], memory [batch, heads, width, size] → y, the memory after the last token.
class SelectiveScan final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& /*attributes*/) const override {
    require(inputs.size() == 7, "it takes x, step, rate, write, read, skip and the memory");
    const std::string rate = inputs[rates].size() == 2 ? "h _n" : "h";
    Signature rule =
        factors("b _t _x, b _t h, " + rate + ", b _t _g, b _t _g, h, b h _w _n -> b _t _x, b h _w _n", inputs);
    const Shape& memory = inputs[memories];
    const std::int64_t heads = memory[1];
    require(product(memory, 1, 4) > 0 && inputs[values][2] == product(memory, 1, 3), "x does not fit the memory");
    const std::int64_t groups = inputs[writes][2] / memory[3];
    require(groups > 0 && inputs[writes][2] % memory[3] == 0 && heads % groups == 0,
            "write and read must have a vector for each of some equal groups of heads");
    // All are cut between heads. A rank holds the groups that its heads use, as it does KV heads.
    const Signature::Use head{rule.inputs[skips].dims[0].factor, heads};
    rule.inputs[values].dims[2] = rule.inputs[steps].dims[2] = rule.outputs[0].dims[2] = head;
    rule.inputs[rates].dims[0] = rule.inputs[skips].dims[0] = head;
    rule.inputs[memories].dims[1] = rule.outputs[1].dims[1] = head;
    rule.inputs[writes].dims[2] = rule.inputs[reads].dims[2] = {head.factor, groups, true};
    return rule;
  }

  void compute(const Kernel& kernel) const override {
    const Array& memory = kernel.outputs[1];
    const Array& groups = kernel.inputs[writes];
    const Sizes sizes{memory.shape[1], memory.shape[2], memory.shape[3], groups.shape[2],
                      kernel.inputs[rates].shape.size() == 2 ? memory.shape[3] : 1};
    const std::int64_t tokens = groups.shape[1];
    const std::int64_t heads_in_group = memory.global_shape[1] / (groups.global_shape[2] / sizes.size);
    const Shape numbers = memory.indices(1);
    const auto in = [&](Input which) { return kernel.inputs[which].floats().data(); };
    const auto head_at = [&](std::int64_t item) {
      const std::int64_t row = item / sizes.heads * tokens;
      const std::int64_t h = item % sizes.heads;
      const std::int64_t start = (row * sizes.heads + h) * sizes.width;
      const std::int64_t group =
          row * sizes.group_stride + local_index(groups.region[2], numbers[h] / heads_in_group * sizes.size);
      return Head{in(values) + start,
                  in(steps) + row * sizes.heads + h,
                  in(rates) + h * sizes.rates,
                  in(writes) + group,
                  in(reads) + group,
                  in(skips)[h],
                  memory.floats().data() + item * sizes.width * sizes.size,
                  kernel.outputs[0].floats().data() + start};
    };
    const auto work = [&](Range items) {
      const std::int64_t each = sizes.width * sizes.size;
      std::copy_n(in(memories) + items.begin * each, items.size() * each, memory.floats().data() + items.begin * each);
      std::vector<float> decays(static_cast<std::size_t>(sizes.size));
      // Narrow heads share cache lines with their neighbours, so all take a few tokens before any takes more.
      constexpr std::int64_t turn = 64;
      for (std::int64_t first = 0; first < tokens; first += turn) {
        for (std::int64_t item = items.begin; item < items.end; ++item)
          advance(head_at(item), sizes, {first, std::min(tokens, first + turn)}, decays.data());
      }
    };
    const std::int64_t items = memory.shape[0] * sizes.heads;
    if (items == 0) return;
    if (count(memory.shape) * tokens < 32768) return work({0, items});
    kernel.parallel(items, work);
  }

  /// Writing and reading are a multiplication and an addition each. A trainer keeps no memory, and makes it again.
  Cost cost(const Kernel& kernel) const override {
    Cost cost = Op::cost(kernel);
    cost.flops = 4 * static_cast<double>(count(kernel.inputs[values].shape)) *
                 static_cast<double>(kernel.inputs[memories].shape[3]);
    cost.kept = {values, steps, writes, reads};
    return cost;
  }

  Example example(const Pick& pick) const override {
    const std::int64_t groups = pick(1, 3);
    const Shape memory{pick(1, 3), groups * pick(1, 3), pick(1, 3), pick(1, 3)};
    const auto rows = [&, tokens = pick(1, 4)](std::int64_t width) { return Shape{memory[0], tokens, width}; };
    const Shape rate = pick(0, 1) == 1 ? Shape{memory[1], memory[3]} : Shape{memory[1]};
    const Shape by_group = rows(groups * memory[3]);
    return {{rows(memory[1] * memory[2]), rows(memory[1]), rate, by_group, by_group, {memory[1]}, memory}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("selective_scan", registry) { registry.add<SelectiveScan>("selective_scan"); }
