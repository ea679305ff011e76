// The rows of a table that a token and those before it hash to.
#include <cmath>

#include "shapes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// ids [batch, tokens], the n - 1 ids before them, n multipliers, and each head's size and offset in the table
/// → rows [batch, tokens, heads], and the history for the next step.
/// The heads are shared equally among the 2-grams to the n-grams. The hash is the XOR of each id times its multiplier.
/// Before the start, and before an id that is `boundary`, every id counts as that one.
/// A state holds floats and starts as zeros, so the history has each id plus 1.
class HashNgrams final : public Op {
 public:
  Signature signature(const std::vector<Shape>& inputs, const Data& attributes) const override {
    Signature signature = factors("b _time, b _past, _n, _head, _head -> b _time _head, b _past", inputs);
    attributes.at("boundary").as_int();
    require(inputs[1][1] > 0 && inputs[2][0] == inputs[1][1] + 1,
            "there must be a multiplier for the token, and one for each of the history");
    require(inputs[3][0] % inputs[1][1] == 0, "the heads cannot be shared equally among the lengths of n-grams");
    signature.outputs[0].dtype = DType::i64;
    return signature;
  }

  void compute(const Kernel& kernel) const override {
    const std::int64_t tokens = kernel.inputs[0].shape[1];
    const std::int64_t past = kernel.inputs[1].shape[1];
    const std::int64_t boundary = kernel.attributes["boundary"].as_int();
    const Shape multipliers = whole_numbers(kernel.inputs[2]);
    const Shape sizes = whole_numbers(kernel.inputs[3]);
    const Shape offsets = whole_numbers(kernel.inputs[4]);
    const std::int64_t heads = std::ssize(sizes) / past;
    std::int64_t* row = kernel.outputs[0].integers().data();
    for (std::int64_t batch = 0; batch < kernel.inputs[0].shape[0]; ++batch) {
      // With a boundary, the ids before it are forgotten.
      const std::span<float> recent = kernel.outputs[1].floats().subspan(batch * past, past);
      std::ranges::copy(kernel.inputs[1].floats().subspan(batch * past, past), recent.begin());
      for (const std::int64_t id : kernel.inputs[0].integers().subspan(batch * tokens, tokens)) {
        require(id >= 0 && id < 1 << 24, "an id is negative, or too large for the history to hold");
        std::uint64_t hash = wrapped(id) * wrapped(multipliers[0]);
        for (std::int64_t back = 1; back <= past; ++back) {
          const float kept = recent[past - back];
          hash ^= wrapped(kept >= 1 ? static_cast<std::int64_t>(kept) - 1 : boundary) * wrapped(multipliers[back]);
          for (std::int64_t head = (back - 1) * heads; head < back * heads; ++head) {
            const std::int64_t size = std::max<std::int64_t>(sizes[head], 1);
            const std::int64_t rest = static_cast<std::int64_t>(hash) % size;
            *row++ = static_cast<std::int64_t>(wrapped(offsets[head]) + wrapped(rest < 0 ? rest + size : rest));
          }
        }
        std::shift_left(recent.begin(), recent.end(), 1);
        recent.back() = static_cast<float>(id + 1);
        if (id == boundary) std::ranges::fill(recent, 0.0F);
      }
    }
  }

  Cost cost(const Kernel& kernel) const override { return {.elements = Op::cost(kernel).elements}; }

  Example example(const Pick& pick) const override {
    const std::int64_t batch = pick(1, 4);
    const std::int64_t past = pick(1, 3);
    const std::int64_t heads = past * pick(1, 2);
    return {{{batch, pick(1, 6)}, {batch, past}, {past + 1}, {heads}, {heads}},
            {{"boundary", 2}},
            {{0, 6}, {2, 1000}, {3, 20}, {4, 20}}};
  }

 private:
  /// Floats serve only while they are too small for any type to have rounded them.
  static Shape whole_numbers(const Array& array) {
    if (array.dtype == DType::i64) return {array.integers().begin(), array.integers().end()};
    Shape numbers;
    for (const float number : array.floats()) {
      require(std::abs(number) <= 256, "the numbers of the hash are stored as floats, and may have been rounded");
      numbers.push_back(std::llround(std::abs(number)));
    }
    return numbers;
  }

  static std::uint64_t wrapped(std::int64_t number) { return static_cast<std::uint64_t>(number); }
};

}  // namespace

SHARDWRIGHT_PLUGIN("ngrams", registry) { registry.add<HashNgrams>("hash_ngrams"); }
