// Rows of a table by id.
#include "shapes.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::ops;

/// With the vocabulary cut, a rank yields zeros for the ids that it does not own, and the result is a partial sum.
/// The id `padding_idx` yields zeros everywhere and gets no gradient. `sparse` changes no layout and no value.
/// The table may be just the rows from `first` on of one that has `total`. A table of whole numbers yields floats too.
class Embedding final : public Op {
 public:
  explicit Embedding(const char* rule) : Op(rule) {}

  void compute(const Kernel& kernel) const override {
    const std::int64_t width = kernel.inputs[1].shape[1];
    const std::span<float> out = kernel.outputs[0].floats();
    std::ranges::fill(out, 0.0F);
    const auto look_up = [&](auto table) {
      for_owned_ids(kernel, [&](std::int64_t token, std::int64_t row) {
        std::ranges::transform(table.subspan(row * width, width), out.data() + token * width,
                               [](auto number) { return static_cast<float>(number); });
      });
    };
    const Array& table = kernel.inputs[1];
    table.dtype == DType::i64 ? look_up(table.integers()) : look_up(table.floats());
  }

  Backward backward(std::size_t /*inputs*/) const override { return {.saved = {0, 1}, .produced = {1}}; }

  bool gradient(const Kernel& kernel) const override {
    const std::int64_t width = kernel.inputs[1].shape[1];
    const float* incoming = kernel.inputs[2].floats().data();
    const std::span<float> table = kernel.outputs[0].floats();
    std::ranges::fill(table, 0.0F);
    for_owned_ids(kernel, [&](std::int64_t token, std::int64_t row) {
      for (std::int64_t i = 0; i < width; ++i) table[row * width + i] += incoming[token * width + i];
    });
    return true;
  }

  Cost cost(const Kernel& kernel) const override {
    return {.elements = 2 * static_cast<double>(count(kernel.outputs[0].shape)), .kept = {0}};
  }

  Example example(const Pick& pick) const override {
    const std::int64_t vocabulary = pick(1, 9);
    return {{random_shape(pick, 0, 2), {vocabulary, pick(1, 6)}},
            {{"padding_idx", pick(-1, vocabulary - 1)}, {"sparse", pick(0, 1) == 1}},
            {{0, vocabulary}}};
  }

 private:
  template <class Visit>
  static void for_owned_ids(const Kernel& kernel, Visit visit) {
    const std::span<std::int64_t> ids = kernel.inputs[0].integers();
    const Array& table = kernel.inputs[1];
    const std::int64_t padding = kernel.attributes.integer("padding_idx", -1);
    const std::int64_t first = kernel.attributes.has("first") ? kernel.attributes["first"].as_count(0) : 0;
    const std::int64_t total = kernel.attributes.integer("total", table.global_shape[0]);
    for (std::int64_t token = 0; token < std::ssize(ids); ++token) {
      const std::int64_t id = ids[token];
      if (id < 0 || id >= total)
        throw Error("the id " + std::to_string(id) + " is outside a table of " + std::to_string(total) + " rows");
      const std::int64_t row = local_index(table.region[0], id - first);
      if (id != padding && local_index(table.region[0], id - first + 1) > row) visit(token, row);
    }
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("lookup", registry) {
  registry.add<Embedding>("embedding", "...,vh->...h");
  registry.add<Embedding>("embedding_no_vocab_parallel", "...,_vh->...h");
}
