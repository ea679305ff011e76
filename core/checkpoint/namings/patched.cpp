#include "checkpoint/namings/patched.hpp"

#include <algorithm>
#include <functional>

#include "transfer/patches.hpp"

namespace shardwright {
namespace {

class ExplainedSource final : public PatchedSource {
 public:
  ExplainedSource(std::shared_ptr<const Source> values, std::function<Patches(const Shape&)> explain)
      : values_(std::move(values)), explain_(std::move(explain)) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    if (values_) return values_->read(region, out);
    std::ranges::fill(out, std::byte{0});
  }

  void expect(const Region& region, ReadPlan& plan) const override {
    if (values_) values_->expect(region, plan);
  }

  Patches patches(const Shape& shape) const override { return explain_(shape); }

 private:
  std::shared_ptr<const Source> values_;
  std::function<Patches(const Shape&)> explain_;
};

}  // namespace

Patches patches_of(const Source* source, const Shape& shape) {
  const auto* patched = dynamic_cast<const PatchedSource*>(source);
  return patched != nullptr ? patched->patches(shape) : std::nullopt;
}

std::shared_ptr<const Source> logical_source(std::string name) {
  return std::make_shared<ExplainedSource>(
      nullptr, [name = std::move(name)](const Shape& shape) { return std::vector{whole_patch(name, shape)}; });
}

std::shared_ptr<const Source> as_constant(std::shared_ptr<const Source> values) {
  return std::make_shared<ExplainedSource>(std::move(values),
                                           [](const Shape& /*shape*/) { return std::vector<Patch>(); });
}

std::shared_ptr<const Source> as_function(std::shared_ptr<const Source> values, std::string function,
                                          std::shared_ptr<const Source> argument) {
  const auto explain = [function = std::move(function), argument = std::move(argument)](const Shape& shape) {
    Patches patches = patches_of(argument.get(), shape);
    if (!patches) return patches;
    for (Patch& patch : *patches) {
      if (patch.logical.empty() || !patch.values.empty()) return Patches();
      patch.values = function;
    }
    return patches;
  };
  return std::make_shared<ExplainedSource>(std::move(values), explain);
}

}  // namespace shardwright
