// A plugin that goes wrong in the way that the variable FAULT names.
#include <algorithm>
#include <cstdlib>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class Pair final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {}; }
  void declare(const Data& /*attributes*/, Declaration& /*holds*/) const override {}
};

/// Sums each row, but its rule lets the row be cut with nothing partial.
class WrongRule final : public Op {
 public:
  WrongRule() : Op("ij->i") {}

  Inference infer(const Request& request) const override {
    Inference inference = Op::infer(request);
    inference.outputs[0].spec.partial.clear();
    return inference;
  }

  void compute(const Kernel& kernel) const override {
    std::ranges::fill(kernel.outputs[0].floats(), 0.0F);
    const std::span<float> in = kernel.inputs[0].floats();
    for (std::size_t i = 0; i < in.size(); ++i) kernel.outputs[0].floats()[i / kernel.inputs[0].shape[1]] += in[i];
  }
};

/// Adds each element's index, but takes the local one for the global one.
class WrongKernel final : public Op {
 public:
  WrongKernel() : Op("i->i") {}

  void compute(const Kernel& kernel) const override {
    const std::span<float> in = kernel.inputs[0].floats();
    for (std::size_t i = 0; i < in.size(); ++i) kernel.outputs[0].floats()[i] = in[i] + static_cast<float>(i);
  }
};

class Thrower final : public Mutator {
  NodePtr visit_parameter(const std::string& /*path*/, const std::shared_ptr<Parameter>& /*node*/) override {
    throw 42;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("faulty", registry) {
  const char* chosen = std::getenv("FAULT");
  const std::string fault = chosen != nullptr ? chosen : "";
  if (fault == "own_mode") {
    Patterns& attention = registry.patterns("attention");
    attention.pattern("tp1d", "hidden", attention.placements("tp1d", "replicate"));
    return;
  }
  if (fault == "same_mode")
    registry.patterns("linear").pattern("tp1d", "col", {{"weight", replicated()}, {"bias", replicated()}});
  if (fault == "omits") registry.add_layer<Pair>("pair", {"a", "b"}).pattern("tp1d", "x", {{"a", replicated()}});
  if (fault == "unknown")
    registry.add_layer<Pair>("pair", {"a"}).pattern("tp1d", "x", {{"a", replicated()}, {"c", replicated()}});
  if (fault == "wrong_rule") registry.add<WrongRule>("row_sum");
  if (fault == "wrong_kernel") registry.add<WrongKernel>("add_index");
  if (fault == "wrong_dim")
    registry.patterns("linear").pattern("tp1d", "mine", {{"weight", cut("outs")}, {"bias", replicated()}});
  if (fault == "mutator") registry.add_mutator<Thrower>("thrower");
  if (fault == "throws") throw std::runtime_error("no licence for this");
}
