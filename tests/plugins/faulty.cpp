// A plugin that goes wrong in the way that the variable FAULT names.
#include <cstdlib>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

class Pair final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {}; }
  void declare(const Data& /*attributes*/, Declaration& /*holds*/) const override {}
};

}  // namespace

SHARDWRIGHT_PLUGIN("faulty", registry) {
  const char* chosen = std::getenv("FAULT");
  const std::string fault = chosen != nullptr ? chosen : "";
  if (fault == "same_layer") registry.add_layer<Pair>("linear", {});
  if (fault == "same_mode")
    registry.patterns("linear").pattern("tp1d", "col", {{"weight", replicated()}, {"bias", replicated()}});
  if (fault == "omits") registry.add_layer<Pair>("pair", {"a", "b"}).pattern("tp1d", "x", {{"a", replicated()}});
  if (fault == "unknown")
    registry.add_layer<Pair>("pair", {"a"}).pattern("tp1d", "x", {{"a", replicated()}, {"c", replicated()}});
  if (fault == "throws") throw std::runtime_error("no licence for this");
}
