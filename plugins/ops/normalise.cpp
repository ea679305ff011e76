// Ops that need a whole row: norms, softmax and cross-entropy.
#include <cmath>

#include "shapes.hpp"
#include "vector_math.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

struct Moments {
  float mean;
  float variance;
};

VECTORISED Moments normalise_row(const float* x, const float* scale, const float* bias, float* out, std::int64_t size,
                                 bool centred, float epsilon) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::int64_t i = 0; i < size; ++i) sum += x[i];
  const float mean = centred ? sum / static_cast<float>(size) : 0;
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (std::int64_t i = 0; i < size; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const float variance = squares / static_cast<float>(size);
  const float inverse = 1 / std::sqrt(variance + epsilon);
  for (std::int64_t i = 0; i < size; ++i) out[i] = (x[i] - mean) * inverse * scale[i];
  for (std::int64_t i = 0; bias != nullptr && i < size; ++i) out[i] += bias[i];
  return {mean, variance};
}

std::vector<Shape> first(const std::vector<Shape>& saved, std::size_t inputs) {
  require(saved.size() >= inputs, "too few tensors are saved");
  return {saved.begin(), saved.begin() + static_cast<std::ptrdiff_t>(inputs)};
}

/// x, scale → out, inverse root mean square
class RmsNorm final : public Op {
 public:
  RmsNorm() : Op("... _h, _h -> ... _h, ...") {}

  void compute(const Kernel& kernel) const override {
    const std::int64_t size = kernel.inputs[1].shape[0];
    const auto epsilon = static_cast<float>(kernel.attributes.real("epsilon", 1e-6));
    const std::span<float> inverses = kernel.outputs[1].floats();
    const float* x = kernel.inputs[0].floats().data();
    const float* scale = kernel.inputs[1].floats().data();
    float* out = kernel.outputs[0].floats().data();
    for_rows(kernel, std::ssize(inverses), size, [&](std::int64_t r) {
      inverses[r] =
          1 / std::sqrt(normalise_row(x + r * size, scale, nullptr, out + r * size, size, false, epsilon).variance +
                        epsilon);
    });
  }

  Backward backward(std::size_t /*inputs*/) const override { return {.saved = {0, 1, 3}, .produced = {0, 1}}; }
  std::vector<Shape> input_shapes(const std::vector<Shape>& saved, const Shape& /*incoming*/,
                                  const Data& /*attributes*/) const override {
    return first(saved, 2);
  }
};

/// x, scale and perhaps bias → out, mean, variance
class LayerNorm final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 2 || inputs.size() == 3, "it takes x, scale and perhaps bias");
    const Shape& shape = inputs[0];
    const std::size_t begin = dim_for(attributes.integer("begin_norm_axis", -1), shape);
    const Signature::Tensor moments = by_position({shape.begin(), shape.begin() + static_cast<std::ptrdiff_t>(begin)});
    Signature::Tensor x{shape, moments.dims};
    x.dims.resize(shape.size());
    Signature signature{{x}, {x, moments, moments}};
    for (std::size_t i = 1; i < inputs.size(); ++i) {
      require(inputs[i] == Shape{product(shape, begin, shape.size())},
              "scale and bias must be vectors, as long as the dims that are normalised");
      signature.inputs.push_back(by_position(inputs[i], 0));
    }
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const std::int64_t size = kernel.inputs[1].shape[0];
    const auto epsilon = static_cast<float>(kernel.attributes.real("epsilon", 1e-5));
    const float* x = kernel.inputs[0].floats().data();
    const float* scale = kernel.inputs[1].floats().data();
    const float* bias = kernel.inputs.size() == 3 ? kernel.inputs[2].floats().data() : nullptr;
    float* out = kernel.outputs[0].floats().data();
    const std::span<float> means = kernel.outputs[1].floats();
    const std::span<float> variances = kernel.outputs[2].floats();
    for_rows(kernel, std::ssize(means), size, [&](std::int64_t r) {
      const Moments moments = normalise_row(x + r * size, scale, bias, out + r * size, size, true, epsilon);
      means[r] = moments.mean;
      variances[r] = moments.variance;
    });
  }

  Backward backward(std::size_t inputs) const override {
    Backward backward = Op::backward(inputs);
    backward.saved.insert(backward.saved.end(), {inputs + 1, inputs + 2});
    return backward;
  }

  std::vector<Shape> input_shapes(const std::vector<Shape>& saved, const Shape& /*incoming*/,
                                  const Data& /*attributes*/) const override {
    return first(saved, saved.size() > 4 ? 3 : 2);
  }

  Example example(const Pick& pick) const override {
    const Shape shape = random_shape(pick, 1, 3);
    const std::int64_t begin = pick(0, std::ssize(shape) - 1);
    Example example{{shape}, {{"begin_norm_axis", begin}}};
    example.inputs.resize(static_cast<std::size_t>(pick(2, 3)),
                          {product(shape, static_cast<std::size_t>(begin), shape.size())});
    return example;
  }
};

/// Calls `use` with each line along the attribute `axis`: its number, where it starts, its step, and its normaliser.
template <class Use>
void softmax_lines(const Kernel& kernel, Use use) {
  const Array& x = kernel.inputs[0];
  const Around around(x.shape, dim_for(kernel.attributes.integer("axis", -1), x.shape));
  const float* in = x.floats().data();
  float* out = kernel.outputs[0].floats().data();
  std::vector<float> line(static_cast<std::size_t>(around.size));
  for (std::int64_t number = 0; number < around.outer * around.inner; ++number) {
    const std::int64_t start = number / around.inner * around.size * around.inner + number % around.inner;
    for (std::int64_t i = 0; i < around.size; ++i) line[i] = in[start + i * around.inner];
    use(number, start, around, softmax(line.data(), around.size));
    for (std::int64_t i = 0; i < around.size; ++i) out[start + i * around.inner] = line[i];
  }
}

class Softmax final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 1, "it takes one input");
    const Signature::Tensor x = by_position(inputs[0], dim_for(attributes.integer("axis", -1), inputs[0]));
    return {{x}, {x}};
  }

  void compute(const Kernel& kernel) const override {
    softmax_lines(kernel, [](auto... /*line*/) {});
  }
  Backward backward(std::size_t /*inputs*/) const override { return {.saved = {1}, .produced = {0}}; }

  Example example(const Pick& pick) const override {
    const Shape shape = random_shape(pick, 1, 3);
    return {{shape}, {{"axis", pick(-std::ssize(shape), std::ssize(shape) - 1)}}};
  }
};

/// logits, label → softmax, loss. A label is a class, or with `soft_label` a weight for each class.
class CrossEntropy final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 2, "it takes logits and labels");
    const std::size_t axis = dim_for(attributes.integer("axis", -1), inputs[0]);
    Shape losses = inputs[0];
    losses[axis] = 1;
    require(inputs[1] == (attributes.flag("soft_label") ? inputs[0] : losses), "the labels do not fit the logits");
    return {{by_position(inputs[0], axis), by_position(inputs[1], axis)},
            {by_position(inputs[0], axis), by_position(losses, axis)}};
  }

  void compute(const Kernel& kernel) const override {
    const std::span<float> logits = kernel.inputs[0].floats();
    softmax_lines(kernel, [&](std::int64_t number, std::int64_t start, const Around& around, Normaliser normaliser) {
      const auto surprise = [&](std::int64_t i) {
        return normaliser.largest + std::log(normaliser.sum) - logits[start + i * around.inner];
      };
      float& loss = kernel.outputs[1].floats()[number] = 0;
      if (kernel.attributes.flag("soft_label")) {
        for (std::int64_t i = 0; i < around.size; ++i)
          loss += kernel.inputs[1].floats()[start + i * around.inner] * surprise(i);
        return;
      }
      const std::int64_t label = kernel.inputs[1].integers()[number];
      require(label >= 0 && label < around.size, "a label is outside the classes");
      loss = surprise(label);
    });
  }

  Backward backward(std::size_t /*inputs*/) const override { return {.saved = {1, 2}, .produced = {0}, .incoming = 1}; }

  std::vector<Shape> input_shapes(const std::vector<Shape>& saved, const Shape& /*incoming*/,
                                  const Data& /*attributes*/) const override {
    return {saved.rbegin(), saved.rend()};
  }

  Example example(const Pick& pick) const override {
    const Shape shape = random_shape(pick, 1, 3);
    const std::int64_t axis = pick(0, std::ssize(shape) - 1);
    Example example{{shape, shape}, {{"axis", axis}, {"soft_label", pick(0, 1) == 1}}};
    if (!example.attributes.flag("soft_label")) example.ids[1] = std::exchange(example.inputs[1][axis], 1);
    return example;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("normalise", registry) {
  registry.add<RmsNorm>("rms_norm");
  registry.add<LayerNorm>("layer_norm");
  registry.add<Softmax>("softmax");
  registry.add<CrossEntropy>("cross_entropy_with_softmax");
}
