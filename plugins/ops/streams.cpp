// Hyper-connections keep several residual streams, end to end in the last dim. These ops mix them.
#include <shardwright/checked.hpp>

#include "shapes.hpp"
#include "vector_math.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

std::int64_t streams_in(const Data& attributes, const char* key) {
  return attributes.has(key) ? attributes[key].as_count() : 1;
}

/// x [batch, tokens, from × width] → [batch, tokens, to × width]. Each new stream is the mean of the old ones, or with
/// a second input, [batch, tokens, from × to], their sum by those weights.
class MixStreams final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    attributes.allow_only({"from", "to"});
    Signature signature = factors(inputs.size() == 2 ? "b s _x, b s _w -> b s _x" : "b s _x -> b s _x", inputs);
    const std::int64_t from = streams_in(attributes, "from");
    const std::int64_t to = streams_in(attributes, "to");
    require(inputs[0][2] % from == 0, "the input does not consist of `from` streams");
    require(inputs.size() == 1 || inputs[1][2] == checked_multiply(from, to),
            "there must be a weight for each pair of an old and a new stream");
    signature.outputs[0].shape[2] = checked_multiply(inputs[0][2] / from, to);
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const std::int64_t from = streams_in(kernel.attributes, "from");
    const std::int64_t to = streams_in(kernel.attributes, "to");
    const Shape& shape = kernel.inputs[0].shape;
    const std::int64_t width = shape[2] / from;
    const float* x = kernel.inputs[0].floats().data();
    const float* weights = kernel.inputs.size() == 2 ? kernel.inputs[1].floats().data() : nullptr;
    float* y = kernel.outputs[0].floats().data();
    for_rows(kernel, shape[0] * shape[1], shape[2] * to, [&](std::int64_t token) {
      for (std::int64_t j = 0; j < to; ++j) {
        float* out = y + (token * to + j) * width;
        std::fill_n(out, width, 0.0F);
        for (std::int64_t i = 0; i < from; ++i) {
          const float weight = weights != nullptr ? weights[(token * from + i) * to + j] : 1 / static_cast<float>(from);
          const float* in = x + (token * from + i) * width;
          for (std::int64_t c = 0; c < width; ++c) out[c] += weight * in[c];
        }
      }
    });
  }

  Cost cost(const Kernel& kernel) const override {
    Cost cost = Op::cost(kernel);
    if (kernel.inputs.size() == 1) cost.kept = {};
    return cost;
  }

  Example example(const Pick& pick) const override {
    const std::int64_t from = pick(1, 3);
    const std::int64_t to = pick(1, 3);
    const Shape x{pick(1, 4), pick(1, 6), from * pick(1, 4)};
    Example example{{x}, {{"from", from}, {"to", to}}};
    if (pick(0, 1) == 1) example.inputs.push_back({x[0], x[1], from * to});
    return example;
  }
};

/// The last dim holds a square matrix of logits, with `size` rows. Sinkhorn's iteration brings the sum of each row and
/// column close to 1: a softmax along the rows, then `rounds` divisions by the columns' sums with one by the rows'
/// between each two. `epsilon` is added to the softmax and to each sum.
class Sinkhorn final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    Signature signature = factors("... _matrix -> ... _matrix", inputs);
    const std::int64_t size = attributes.at("size").as_count();
    require(inputs[0].back() == checked_multiply(size, size), "the last dim is no square of `size`");
    require(attributes.at("rounds").as_count(0) <= 65536, "there are more than 65,536 `rounds`");
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const std::int64_t size = kernel.attributes["size"].as_int();
    const std::int64_t rounds = kernel.attributes["rounds"].as_int();
    const auto epsilon = static_cast<float>(kernel.attributes.real("epsilon", 0));
    const std::span<float> out = kernel.outputs[0].floats();
    std::ranges::copy(kernel.inputs[0].floats(), out.begin());
    for_rows(kernel, std::ssize(out) / (size * size), size * size * (rounds + 1), [&](std::int64_t token) {
      float* matrix = out.data() + token * size * size;
      const auto divide_by_sums = [&](std::int64_t between, std::int64_t along) {
        for (std::int64_t line = 0; line < size; ++line) {
          float sum = 0;
          for (std::int64_t i = 0; i < size; ++i) sum += matrix[line * between + i * along];
          for (std::int64_t i = 0; i < size; ++i) matrix[line * between + i * along] /= sum + epsilon;
        }
      };
      for (std::int64_t row = 0; row < size; ++row) softmax(matrix + row * size, size);
      for (std::int64_t i = 0; i < size * size; ++i) matrix[i] += epsilon;
      divide_by_sums(1, size);
      for (std::int64_t round = 1; round < rounds; ++round) {
        divide_by_sums(size, 1);
        divide_by_sums(1, size);
      }
    });
  }

  Example example(const Pick& pick) const override {
    const std::int64_t size = pick(1, 3);
    return {{{pick(1, 4), pick(1, 6), size * size}}, {{"size", size}, {"rounds", pick(1, 3)}, {"epsilon", 1e-6}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("streams", registry) {
  registry.add<MixStreams>("mix_streams");
  registry.add<Sinkhorn>("sinkhorn");
}
