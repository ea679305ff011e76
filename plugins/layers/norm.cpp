// RMS and layer normalisation over the last dim.
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class Norm final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"hidden", "type", "epsilon", "bias"}; }

  void declare(const Data& attributes, Declaration& holds) const override {
    holds.parameter("weight", {"hidden"});
    if (attributes.flag("bias")) holds.parameter("bias", {"hidden"});
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("norm", registry) {
  registry.add_layer<Norm>("norm", {"weight", "bias"})
      .pattern("tp1d", "col", {{"weight", cut("hidden")}, {"bias", cut("hidden")}})
      .default_mode("tp1d", "replicate");
}
