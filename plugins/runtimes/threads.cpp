// One process, whose threads run all the ranks. They reach each other's tensors directly, so nothing is sent.
#include <shardwright/plugin.hpp>
#include <shardwright/runtime.hpp>

namespace {
using namespace shardwright;

class OneProcess final : public World {
 public:
  std::size_t processes() const override { return 1; }
  std::size_t process() const override { return 0; }
  std::vector<std::string> exchange(std::vector<std::string> outgoing) override { return outgoing; }
};

class Threads final : public Runtime {
 public:
  Readiness readiness() const override { return Readiness::always; }
  std::unique_ptr<World> join() const override { return std::make_unique<OneProcess>(); }
};

}  // namespace

SHARDWRIGHT_PLUGIN("threads", registry) { registry.add<Threads>("threads"); }
