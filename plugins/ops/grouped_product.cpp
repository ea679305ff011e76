// A low-rank product whose first matrix is block-diagonal.
#include "blas.hpp"
#include "shapes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// x [batch, tokens, in], down [groups × rank, in / groups], up [out, groups × rank] → [batch, tokens, out].
/// Each group of x's features goes through its own rows of `down`, and all the results through `up`.
///
/// It is one op because a group's heads may lie on several ranks. Each of those holds the group's weights, as it would
/// a KV head, and applies both to its own heads. So only the result is summed over ranks, and not the middle too.
class GroupedProduct final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    Signature signature = factors("b s _in, _middle _each, out _middle -> b s out", inputs);
    const std::int64_t heads = attributes.at("heads").as_count();
    const std::int64_t in = inputs[0][2];
    require(inputs[1][1] > 0 && in > 0 && in % inputs[1][1] == 0 && in % heads == 0 &&
                inputs[1][0] % (in / inputs[1][1]) == 0,
            "the operands do not consist of whole heads and groups");
    constexpr int head_factor = 8;
    signature.inputs[0].dims[2] = {head_factor, heads};
    signature.inputs[1].dims[0] = signature.inputs[2].dims[1] = {head_factor, std::gcd(heads, in / inputs[1][1]), true};
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const Array& x = kernel.inputs[0];
    const Array& down = kernel.inputs[1];
    const Array& up = kernel.inputs[2];
    const std::int64_t each = down.shape[1];
    const std::int64_t rank = down.global_shape[0] / (x.global_shape[2] / each);
    const std::int64_t held = down.shape[0];
    const std::int64_t out = up.shape[0];
    std::ranges::fill(kernel.outputs[0].floats(), 0.0F);
    if (held == 0 || out == 0) return;
    kernel.parallel(x.shape[0] * x.shape[1], [&](Range tokens) {
      std::vector<float> middle(static_cast<std::size_t>(tokens.size() * held));
      const float* features = x.floats().data() + tokens.begin * x.shape[2];
      for (const Range& range : x.region[2]) {
        for (std::int64_t at = range.begin; at < range.end;) {
          const std::int64_t size = std::min(range.end - at, each - at % each);
          const std::int64_t first = at / each * rank;
          const std::int64_t row = local_index(down.region[0], first);
          require(local_index(down.region[0], first + rank) == row + rank,
                  "a rank lacks the group of one of its heads");
          multiply(tokens.size(), rank, size, {features, x.shape[2]},
                   {down.floats().data() + row * each + at % each, each, true}, middle.data() + row, held, 1, true);
          features += size;
          at += size;
        }
      }
      multiply(tokens.size(), out, held, {middle.data(), held}, {up.floats().data(), held, true},
               kernel.outputs[0].floats().data() + tokens.begin * out, out);
    });
  }

  Cost cost(const Kernel& kernel) const override {
    const Array& x = kernel.inputs[0];
    const Array& down = kernel.inputs[1];
    const auto real = [](std::int64_t size) { return static_cast<double>(size); };
    const double rank = real(count(down.global_shape)) / real(x.global_shape[2]);
    Cost cost = Op::cost(kernel);
    cost.flops = 2 * (real(count(x.shape)) * rank + real(count(kernel.outputs[0].shape)) * real(down.shape[0]));
    return cost;
  }

  Example example(const Pick& pick) const override {
    const std::int64_t heads = pick(1, 6);
    const std::int64_t groups = pick(1, 3);
    const std::int64_t in = std::lcm(heads, groups) * pick(1, 2);
    const std::int64_t middle = groups * pick(1, 3);
    return {{{pick(1, 3), pick(1, 4), in}, {middle, in / groups}, {pick(1, 5), middle}}, {{"heads", heads}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("grouped_product", registry) { registry.add<GroupedProduct>("grouped_product"); }
