// Sums, means and maxima over some dims.
#include <cmath>
#include <limits>

#include "shapes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

std::vector<bool> reduced_dims(const Shape& shape, const Data& attributes) {
  const Data& axis = attributes["axis"];
  const Shape axes = axis.is_int() ? Shape{axis.as_int()} : axis.as_ints();
  std::vector<bool> reduced(shape.size(), axes.empty());
  for (const std::int64_t one : axes) {
    require(!reduced[dim_for(one, shape)], "an axis is given twice");
    reduced[dim_for(one, shape)] = true;
  }
  return reduced;
}

class Reduce final : public Op {
 public:
  explicit Reduce(Reduction how) : how_(how) {}

  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    require(inputs.size() == 1, "it takes one input");
    const std::vector<bool> reduced = reduced_dims(inputs[0], attributes);
    Signature::Tensor out;
    for (std::size_t d = 0; d < reduced.size(); ++d) {
      if (reduced[d] && !attributes.flag("keep_dim")) continue;
      out.shape.push_back(reduced[d] ? 1 : inputs[0][d]);
      out.dims.push_back({reduced[d] ? Signature::never_cut : static_cast<int>(d)});
    }
    return {{by_position(inputs[0])}, {out}, how_};
  }

  void compute(const Kernel& kernel) const override {
    const Shape& shape = kernel.inputs[0].shape;
    const std::vector<bool> reduced = reduced_dims(shape, kernel.attributes);
    Shape kept = shape;
    for (std::size_t d = 0; d < kept.size(); ++d) kept[d] = reduced[d] ? 1 : kept[d];
    const std::span<float> in = kernel.inputs[0].floats();
    const std::span<float> out = kernel.outputs[0].floats();
    std::ranges::fill(out, how_ == Reduction::max ? -std::numeric_limits<float>::infinity() : 0);
    for (std::int64_t i = 0; i < std::ssize(in); ++i) {
      float& result = out[broadcast_offset(i, shape, kept)];
      if (how_ != Reduction::max) {
        result += in[i];
      } else if (in[i] > result || std::isnan(in[i])) {
        result = in[i];
      }
    }
    if (how_ != Reduction::avg) return;
    for (float& result : out) result *= static_cast<float>(out.size()) / static_cast<float>(in.size());
  }

  Example example(const Pick& pick) const override {
    const Shape shape = random_shape(pick, 1, 3);
    Shape axes;
    for (std::int64_t d = 0; d < std::ssize(shape); ++d) {
      if (pick(0, 1) == 1) axes.push_back(d);
    }
    return {{shape}, {{"axis", axes}, {"keep_dim", pick(0, 1) == 1}}};
  }

 private:
  Reduction how_;
};

}  // namespace

SHARDWRIGHT_PLUGIN("reduce", registry) {
  registry.add<Reduce>("reduce_sum", Reduction::sum);
  registry.add<Reduce>("reduce_mean", Reduction::avg);
  registry.add<Reduce>("reduce_max", Reduction::max);
}
