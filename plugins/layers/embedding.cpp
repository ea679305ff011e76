// A table with one row for each id.
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class Embedding final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"vocab", "hidden"}; }

  void declare(const Data& /*attributes*/, Declaration& holds) const override {
    holds.parameter("weight", {"vocab", "hidden"});
  }
};

/// Learned positions. A kind of its own, since the table is small and is not cut unless a job asks.
class Positions final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"positions", "hidden"}; }

  void declare(const Data& /*attributes*/, Declaration& holds) const override {
    holds.parameter("weight", {"positions", "hidden"});
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("embedding", registry) {
  registry.add_layer<Embedding>("embedding", {"weight"})
      .pattern("tp1d", "row", {{"weight", cut("vocab")}})
      .pattern("tp1d", "col", {{"weight", cut("hidden")}})
      .default_mode("tp1d", "row");
  registry.add_layer<Positions>("positions", {"weight"})
      .pattern("tp1d", "row", {{"weight", cut("positions")}})
      .pattern("tp1d", "col", {{"weight", cut("hidden")}})
      .default_mode("tp1d", "replicate");
}
