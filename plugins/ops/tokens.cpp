// Ops that add, choose, move or mark the tokens of a sequence, as class tokens and classifiers need.
#include "shapes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// rows [..., width], x [batch, tokens, width] → each sequence with those rows before it.
class Prepend final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& /*attributes*/) const override {
    require(inputs.size() == 2 && !inputs[0].empty() && inputs[1].size() == 3 && inputs[0].back() == inputs[1].back(),
            "it takes rows [..., width], and sequences [batch, tokens, width]");
    Signature::Tensor rows{inputs[0], std::vector<Signature::Use>(inputs[0].size())};
    rows.dims.back() = {2};
    Signature signature{{rows, by_position(inputs[1], 1)}, {by_position(inputs[1], 1)}};
    signature.outputs[0].shape[1] += product(inputs[0], 0, inputs[0].size() - 1);
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const Array& x = kernel.inputs[1];
    const std::int64_t size = x.shape[1] * x.shape[2];
    float* to = kernel.outputs[0].floats().data();
    for (std::int64_t batch = 0; batch < x.shape[0]; ++batch)
      to = std::copy_n(x.floats().data() + batch * size, size, std::ranges::copy(kernel.inputs[0].floats(), to).out);
  }

  Cost cost(const Kernel& /*kernel*/) const override { return {}; }

  Example example(const Pick& pick) const override {
    const Shape shape = random_shape(pick, 3, 3);
    return {{pick(0, 1) == 1 ? Shape{shape[2]} : Shape{1, pick(1, 3), shape[2]}, shape}};
  }
};

/// x [batch, tokens, width], ids → each sequence's row at its last `id`, or its last row if it has none.
class LastMarked final : public Op {
 public:
  LastMarked() : Op("b _s h, b _s -> b h") {}

  void compute(const Kernel& kernel) const override {
    const Shape& shape = kernel.inputs[0].shape;
    const std::int64_t mark = kernel.attributes.at("id").as_int();
    require(shape[1] > 0, "the sequences are empty");
    for (std::int64_t batch = 0; batch < shape[0]; ++batch) {
      const std::int64_t* ids = kernel.inputs[1].integers().data() + batch * shape[1];
      std::int64_t token = shape[1] - 1;
      while (token >= 0 && ids[token] != mark) --token;
      if (token < 0) token = shape[1] - 1;
      std::copy_n(kernel.inputs[0].floats().data() + (batch * shape[1] + token) * shape[2], shape[2],
                  kernel.outputs[0].floats().data() + batch * shape[2]);
    }
  }

  Example example(const Pick& pick) const override {
    const Shape shape = random_shape(pick, 3, 3);
    return {{shape, {shape[0], shape[1]}}, {{"id", 1}}, {{1, 3}}};
  }
};

/// Moves ids one place later, as a decoder reads them. The first is then `first_id`. Without that it is the sequence's
/// own last id before any `padding_id`s.
class ShiftIds final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& /*attributes*/) const override {
    Signature signature = factors("b_s->b_s", inputs);
    require(inputs[0][1] > 0, "the sequences are empty");
    signature.outputs[0].dtype = DType::i64;
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    require(kernel.position == 0, "it needs whole sequences, so the model cannot generate");
    const std::int64_t length = kernel.inputs[0].shape[1];
    for (std::int64_t batch = 0; batch < kernel.inputs[0].shape[0]; ++batch) {
      const std::span<std::int64_t> ids = kernel.inputs[0].integers().subspan(batch * length, length);
      std::int64_t* out = kernel.outputs[0].integers().data() + batch * length;
      const std::int64_t padded = std::ranges::count(ids, kernel.attributes.integer("padding_id", -1));
      out[0] = kernel.attributes.integer("first_id", ids[std::max<std::int64_t>(0, length - padded - 1)]);
      std::copy_n(ids.begin(), length - 1, out + 1);
    }
  }

  Example example(const Pick& pick) const override {
    return {{random_shape(pick, 2, 2)}, {{pick(0, 1) == 1 ? "first_id" : "padding_id", 1}}, {{0, 4}}};
  }
};

/// The id 0 for each token.
class ZeroIds final : public Op {
 public:
  ZeroIds() : Op("bs->bs") {}

  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    Signature signature = Op::signature(inputs, attributes);
    signature.outputs[0].dtype = DType::i64;
    return signature;
  }

  void compute(const Kernel& kernel) const override { std::ranges::fill(kernel.outputs[0].integers(), 0); }
};

}  // namespace

SHARDWRIGHT_PLUGIN("tokens", registry) {
  registry.add<Prepend>("prepend");
  registry.add<LastMarked>("last_marked");
  registry.add<ShiftIds>("shift_ids");
  registry.add<ZeroIds>("zero_ids");
}
