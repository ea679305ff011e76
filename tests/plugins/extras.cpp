// A stranger's plugin: a layer kind, a mode for a shipped kind, and a mutator that changes values.
#include <algorithm>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class Convolution final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {}; }
  void declare(const Data& /*attributes*/, Declaration& holds) const override {
    holds.parameter("weight", {"out", "in", "width"});
  }
};

class Scaled final : public Source {
 public:
  Scaled(std::shared_ptr<const Source> inner, float factor) : inner_(std::move(inner)), factor_(factor) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    inner_->read(region, out);
    for (float& value : std::span(reinterpret_cast<float*>(out.data()), out.size() / sizeof(float))) value *= factor_;
  }

 private:
  std::shared_ptr<const Source> inner_;
  float factor_;
};

class Scale final : public Mutator {
 public:
  explicit Scale(const Data& options)
      : match_(options.at("match").as_text()), factor_(static_cast<float>(options.at("factor").as_real())) {}

 private:
  NodePtr visit_parameter(const std::string& path, const std::shared_ptr<Parameter>& node) override {
    if (!path_matches(match_, path) || node->dtype != DType::f32) return node;
    auto scaled = std::make_shared<Parameter>(*node);
    scaled->source = std::make_shared<Scaled>(node->source, factor_);
    return scaled;
  }

  std::string match_;
  float factor_;
};

/// Doubles its input, on every rank but those whose part does not start at the first column.
class Fragile final : public Op {
 public:
  Fragile() : Op("...i->...i") {}

  void compute(const Kernel& kernel) const override {
    if (kernel.inputs[0].region.back().front().begin > 0) throw std::runtime_error("the device caught fire");
    std::ranges::transform(kernel.inputs[0].floats(), kernel.outputs[0].floats().begin(),
                           [](float x) { return 2 * x; });
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("extras", registry) {
  registry.add_layer<Convolution>("convolution", {"weight"})
      .pattern("tp1d", "out", {{"weight", cut("out")}})
      .pattern("tp1d", "in", {{"weight", cut("in")}})
      .pattern("tp1d", "width", {{"weight", cut("width")}});
  registry.patterns("linear").pattern("tp1d", "col_whole_bias", {{"weight", cut("out")}, {"bias", replicated()}});
  registry.add<Fragile>("fragile");
  registry.add_mutator<Scale>("scale");
}
