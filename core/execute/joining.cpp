#include "execute/joining.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <shardwright/error.hpp>

namespace shardwright {
namespace {

/// The variables in which a launcher tells each task its number, and how many there are.
struct Launcher {
  const char* name;
  const char* task;
  const char* tasks;
};

/// One may run inside another's allocation, so the likeliest to be innermost comes first.
constexpr std::array launchers{Launcher{"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                               Launcher{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
                               Launcher{"mpiexec", "PMI_RANK", "PMI_SIZE"}};

long number_in_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? 0 : std::strtol(value, nullptr, 10);
}

long tasks_of(const Launcher& launcher) {
  if (std::getenv(launcher.tasks) != nullptr) return number_in_variable(launcher.tasks);
  // A batch script has SLURM_NTASKS too, but it is no step, and runs once, as task 0.
  const bool is_task = std::getenv("SLURM_STEP_ID") != nullptr || number_in_variable("SLURM_PROCID") > 0;
  return launcher.name == std::string_view("srun") && is_task ? number_in_variable("SLURM_NTASKS") : 1;
}

/// A task's children inherit its variables. Nothing says that the other tasks start such a child too, so one that
/// waited for them might wait for ever.
bool is_child_of_task(const Launcher& launcher) {
  const std::string own = fmt::format("{}={}", launcher.task, std::getenv(launcher.task));
  std::ifstream parent(fmt::format("/proc/{}/environ", ::getppid()));
  for (std::string entry; std::getline(parent, entry, '\0');) {
    if (entry == own) return true;
  }
  return false;
}

const Runtime* runtime_that_is(const Registry& registry, Runtime::Readiness wanted) {
  for (const std::string& name : registry.names<Runtime>()) {
    if (const auto& runtime = registry.get<Runtime>(name); runtime.readiness() == wanted) return &runtime;
  }
  return nullptr;
}

/// Null if the process is on its own.
std::unique_ptr<World> join_launched(const Registry& registry, bool may_work_alone) {
  const auto* launcher =
      std::ranges::find_if(launchers, [](const Launcher& one) { return std::getenv(one.task) != nullptr; });
  const bool is_known = launcher != launchers.end();
  if (is_known && is_child_of_task(*launcher)) return nullptr;
  if (const Runtime* runtime = runtime_that_is(registry, Runtime::Readiness::launched)) return runtime->join();
  if (!is_known || may_work_alone || tasks_of(*launcher) < 2) return nullptr;
  throw Error(fmt::format("{} started {} tasks, and each would run the whole job", launcher->name, tasks_of(*launcher)),
              {.cause = "no loaded runtime knows how they can reach each other",
               .works = "one task; Open MPI's mpirun; --runtime mpi, if the launcher provides PMIx; or --runtime "
                        "threads, if each task has a job of its own"});
}

}  // namespace

std::unique_ptr<World> join_world(const Registry& registry, const Data& chosen, bool may_work_alone) {
  if (chosen == Data("auto")) {
    if (auto world = join_launched(registry, may_work_alone)) return world;
  } else if (!chosen.is_null()) {
    return registry.get<Runtime>(chosen.as_text(), chosen.origin()).join();
  }
  const Runtime* runtime = runtime_that_is(registry, Runtime::Readiness::always);
  return runtime != nullptr ? runtime->join() : nullptr;
}

}  // namespace shardwright
