// Clips f32 weights to ±limit as they are read, so that a cast to f16 cannot overflow.
#include <algorithm>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class Clipped final : public Source {
 public:
  Clipped(std::shared_ptr<const Source> inner, float limit) : inner_(std::move(inner)), limit_(limit) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    inner_->read(region, out);
    for (float& value : std::span(reinterpret_cast<float*>(out.data()), out.size() / sizeof(float)))
      value = std::clamp(value, -limit_, limit_);
  }

  void expect(const Region& region, ReadPlan& plan) const override { inner_->expect(region, plan); }

 private:
  std::shared_ptr<const Source> inner_;
  float limit_;
};

class Clip final : public Mutator {
 public:
  explicit Clip(const Data& options) : limit_(static_cast<float>(options.real("limit", 65504))) {
    options.allow_only({"limit"});
  }

 private:
  NodePtr visit_parameter(const std::string& /*path*/, const std::shared_ptr<Parameter>& node) override {
    if (node->dtype != DType::f32 || !node->source) return node;
    auto clipped = std::make_shared<Parameter>(*node);
    clipped->source = std::make_shared<Clipped>(node->source, limit_);
    return clipped;
  }

  float limit_;
};

}  // namespace

SHARDWRIGHT_PLUGIN("clip", registry) { registry.add_mutator<Clip>("clip"); }
