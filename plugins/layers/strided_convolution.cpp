// A convolution that mixes all channels, over any number of dims. With its stride equal to its kernel it embeds the
// patches of an image. The result has a row for each place of the filter: [batch, places, out].
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

/// The filter's size along each dim of the grid.
Shape kernel_of(const Data& attributes) {
  const Data& kernel = attributes.at("kernel");
  const std::int64_t dims = kernel.is_list() ? std::ssize(kernel.as_list()) : attributes.integer("grid_dims", 2);
  if (dims < 1 || dims > 3) throw Error("a convolution runs over 1 to 3 dims", {.where = kernel.origin()});
  Shape sizes;
  for (std::int64_t d = 0; d < dims; ++d) sizes.push_back((kernel.is_list() ? kernel.as_list()[d] : kernel).as_count());
  return sizes;
}

class StridedConvolution final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"in", "out", "kernel", "grid_dims", "stride", "padding", "bias", "channels_last"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    std::vector<std::string> dims{"out", "in"};
    for (const std::int64_t size : kernel_of(attributes)) {
      dims.push_back("kernel_" + std::to_string(dims.size() - 2));
      holds.dim(dims.back(), Dim{size});
    }
    holds.parameter("weight", dims);
    if (attributes.flag("bias")) holds.parameter("bias", {"out"});
  }

  Value forward(Graph& g, Value x) const override {
    Data windows{{"kernel", kernel_of(g.attributes())}};
    for (const char* key : {"stride", "padding", "channels_last"}) {
      if (g.attributes().has(key)) windows.set(key, g.attributes()[key]);
    }
    const Value filters = g.op("reshape", {g.parameter("weight")}, {{"shape", Shape{0, -1}}});
    const Value y = g.op("matmul", {g.op("unfold", {x}, windows), filters}, {{"trans_y", true}});
    return g.has("bias") ? g.op("add", {y, g.parameter("bias")}) : y;
  }

  Example example(const Pick& pick) const override {
    const std::int64_t in = pick(2, 6);
    const bool channels_last = pick(0, 1) == 1;
    const Shape kernel(static_cast<std::size_t>(pick(1, 2)), pick(1, 3));
    Shape shape{pick(1, 3)};
    for (const std::int64_t size : kernel) shape.push_back(size + pick(0, 3));
    shape.insert(channels_last ? shape.end() : shape.begin() + 1, in);
    const std::int64_t stride = pick(1, 2);
    // With both, a short input may have a row for each token by chance, and be taken for a decoder's.
    const std::int64_t padding = pick(0, 2 - stride);
    return {{shape},
            {{"in", in},
             {"out", pick(2, 9)},
             {"kernel", kernel},
             {"stride", stride},
             {"padding", padding},
             {"bias", pick(0, 1) == 1},
             {"channels_last", channels_last}}};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("strided_convolution", registry) {
  // A patch embedding is small, and what follows it needs whole rows.
  registry.add_layer<StridedConvolution>("strided_convolution", {"weight", "bias"})
      .pattern("tp1d", "col", {{"weight", cut("out")}, {"bias", cut("out")}})
      .pattern("tp1d", "row", {{"weight", cut("in")}, {"bias", replicated()}})
      .default_mode("tp1d", "replicate");
}
