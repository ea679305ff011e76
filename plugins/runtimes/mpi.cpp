// The processes that mpirun started.
#include <cstdlib>
#include <shardwright/lazy.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/runtime.hpp>

namespace {
using namespace shardwright;

class Mpi final : public Runtime {
 public:
  Readiness readiness() const override {
    return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr ? Readiness::launched : Readiness::on_request;
  }
  std::unique_ptr<World> join() const override {
    return std::unique_ptr<World>(lazy_function<World*()>("mpi_world", "shardwright_join_mpi")());
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("mpi", registry) { registry.add<Mpi>("mpi"); }
