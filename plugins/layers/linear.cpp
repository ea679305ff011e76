// y = x Wᵀ + b. The modes are named for the mathematics, however the weight is stored.
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class Linear final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"in", "out", "bias", "transposed"}; }

  void declare(const Data& attributes, Declaration& holds) const override {
    if (attributes.flag("transposed")) {
      holds.parameter("weight", {"in", "out"});
    } else {
      holds.parameter("weight", {"out", "in"});
    }
    if (attributes.flag("bias")) holds.parameter("bias", {"out"});
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("linear", registry) {
  registry.add_layer<Linear>("linear", {"weight", "bias"})
      .pattern("tp1d", "col", {{"weight", cut("out")}, {"bias", cut("out")}})
      .pattern("tp1d", "row", {{"weight", cut("in")}, {"bias", replicated()}})
      .default_mode("tp1d", "col");
}
