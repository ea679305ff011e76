// Tokens that hold the place of something else, such as an image's features.
#include "shapes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// x [batch, tokens, features], its ids, and rows [..., features] → x with the rows at the tokens of the id `id`, in
/// order through the batch. With `add` they are added to what is there. Tokens for which no row is left stay.
class PlaceRows final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    attributes.at("id").as_int();
    require(inputs.size() == 3 && inputs[0].size() == 3 && inputs[1] == Shape{inputs[0][0], inputs[0][1]} &&
                !inputs[2].empty(),
            "it takes [batch, tokens, features], the tokens' ids, and rows");
    if (inputs[2].back() != inputs[0][2]) {
      throw Error("the rows have " + std::to_string(inputs[2].back()) + " features, and the tokens have " +
                  std::to_string(inputs[0][2]));
    }
    Signature::Tensor rows{inputs[2], std::vector<Signature::Use>(inputs[2].size())};
    rows.dims.back() = {2};
    return {{by_position(inputs[0]), {inputs[1], {{}, {}}}, rows}, {by_position(inputs[0])}};
  }

  void compute(const Kernel& kernel) const override {
    const Array& x = kernel.inputs[0];
    const std::span<std::int64_t> ids = kernel.inputs[1].integers();
    const Array& rows = kernel.inputs[2];
    const std::int64_t id = kernel.attributes.at("id").as_int();
    const bool adds = kernel.attributes.flag("add");
    const std::int64_t features = x.shape[2];
    const std::int64_t all = product(rows.shape, 0, rows.shape.size() - 1);
    // Each rank counts through all the ids, since the rows of its tokens depend on those before.
    Shape row_of(ids.size(), -1);
    for (std::int64_t token = 0, row = 0; token < std::ssize(ids) && row < all; ++token) {
      if (ids[token] == id) row_of[token] = row++;
    }
    float* out = kernel.outputs[0].floats().data();
    std::ranges::copy(x.floats(), out);
    const Shape tokens = x.indices(1);
    for (const std::int64_t batch : x.indices(0)) {
      for (const std::int64_t token : tokens) {
        const std::int64_t row = row_of[batch * x.global_shape[1] + token];
        const float* from = rows.floats().data() + std::max<std::int64_t>(row, 0) * features;
        for (std::int64_t i = 0; row >= 0 && i < features; ++i) out[i] = adds ? out[i] + from[i] : from[i];
        out += features;
      }
    }
  }

  Cost cost(const Kernel& kernel) const override { return {.elements = Op::cost(kernel).elements, .kept = {1}}; }

  Example example(const Pick& pick) const override {
    const Shape x{pick(1, 3), pick(1, 6), pick(1, 6)};
    return {{x, {x[0], x[1]}, {pick(1, 2), pick(1, 4), x[2]}}, {{"id", 1}, {"add", pick(0, 1) == 1}}, {{1, 2}}};
  }
};

/// Ids with `to`, or else 0, in place of `id`, and with `and_above` of all larger ones: a placeholder need have no row
/// in the table.
class ReplaceId final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    attributes.at("id").as_int();
    Signature signature = factors("...->...", inputs);
    signature.outputs[0].dtype = DType::i64;
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const std::int64_t first = kernel.attributes.at("id").as_int();
    const std::int64_t last = kernel.attributes.flag("and_above") ? INT64_MAX : first;
    std::ranges::replace_copy_if(
        kernel.inputs[0].integers(), kernel.outputs[0].integers().begin(),
        [&](std::int64_t id) { return id >= first && id <= last; }, kernel.attributes.integer("to", 0));
  }

  Cost cost(const Kernel& /*kernel*/) const override { return {}; }
  Example example(const Pick& pick) const override { return {{random_shape(pick, 1, 2)}, {{"id", 2}}, {{0, 4}}}; }
};

/// ids and marks → for each token, the number from 1 of the unbroken run of ones that it lies in, or 0. The marks are
/// the prompt's, and later tokens lie in no run.
class NumberRuns final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& /*attributes*/) const override {
    Signature signature = factors("b _s, b _marked -> b _s", inputs);
    signature.outputs[0].dtype = DType::i64;
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const std::int64_t tokens = kernel.inputs[0].shape[1];
    const std::int64_t marked = kernel.inputs[1].shape[1];
    const std::span<std::int64_t> out = kernel.outputs[0].integers();
    std::ranges::fill(out, 0);
    for (std::int64_t batch = 0; batch < kernel.inputs[0].shape[0]; ++batch) {
      const std::int64_t* marks = kernel.inputs[1].integers().data() + batch * marked;
      for (std::int64_t token = 0, run = 0; token < std::min(marked, kernel.position + tokens); ++token) {
        if (marks[token] != 1) continue;
        if (token == 0 || marks[token - 1] != 1) ++run;
        if (token >= kernel.position) out[batch * tokens + token - kernel.position] = run;
      }
    }
  }

  Cost cost(const Kernel& /*kernel*/) const override { return {}; }

  Example example(const Pick& pick) const override {
    const std::int64_t batch = pick(1, 3);
    return {{{batch, pick(1, 6)}, {batch, pick(1, 6)}}, {}, {{0, 9}, {1, 2}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("placeholders", registry) {
  registry.add<PlaceRows>("place_rows");
  registry.add<ReplaceId>("replace_id");
  registry.add<NumberRuns>("number_runs");
}
