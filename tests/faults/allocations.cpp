// Runs a job on ./model once for each allocation that it makes, and fails that one. Prints how many there were,
// and how many ended the process. Only those in libstdc++'s paths may: version 12 frees a wild pointer as it recovers.
#include <dlfcn.h>
#include <execinfo.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <map>
#include <shardwright/job.hpp>
#include <sstream>

namespace {
using namespace shardwright;
namespace fs = std::filesystem;

/// The allocation at which this passes 0 fails.
std::atomic<long> countdown = -1;

/// Shared with the child that runs the jobs.
struct Progress {
  long number = 0;
  bool is_in_path = false;
  bool is_finished = false;
}* progress = nullptr;

bool is_called_by_path() {
  std::array<void*, 8> frames{};
  backtrace(frames.data(), frames.size());
  return std::ranges::any_of(frames, [](void* frame) {
    Dl_info symbol{};
    return dladdr(frame, &symbol) != 0 && symbol.dli_sname != nullptr &&
           std::strstr(symbol.dli_fname, "libstdc++") != nullptr &&
           std::strstr(symbol.dli_sname, "filesystem") != nullptr;
  });
}

using Contents = std::map<fs::path, std::string>;

Contents contents(const fs::path& folder) {
  Contents files;
  if (!fs::exists(folder)) return files;
  for (const auto& entry : fs::directory_iterator(folder))
    files[entry.path().filename()] = (std::ostringstream() << std::ifstream(entry.path()).rdbuf()).str();
  return files;
}

Job job_for(const char* model, const char* output, int tp, bool force) {
  Job job;
  job.set({{"model", model}, {"threads", 1}, {"output", {{"path", output}, {"force", force}, {"sync", false}}}});
  if (tp > 1) job.set({{"mesh", {{"tp", tp}}}});
  return job;
}

void require(bool holds, const std::string& what) {
  if (holds) return;
  std::cerr << "after allocation " << progress->number << " failed, " << what << "\n";
  _exit(EXIT_FAILURE);
}

/// Fails each `step`th allocation in turn.
void sweep(const std::string& name, long step) {
  const Host host({.load = {{"attention", "embedding", "linear", "mlp", "norm"}}});
  job_for("model", "ranks", 2, false).run(host, "split");
  const bool overwrites = name == "overwrite";
  const std::string command = name == "merge" ? "merge" : "split";
  const Job job = job_for(name == "split" ? "model" : "ranks", "out", name == "split" ? 2 : 1, overwrites);
  const auto reset = [&] {
    fs::remove_all("out");
    if (overwrites) fs::copy("ranks", "out");
  };
  reset();
  const std::pair sources{contents("model"), contents("ranks")};
  const Contents old = contents("out");
  job.run(host, command);
  const Contents fresh = contents("out");
  reset();

  const auto require_recovery = [&](bool has_failed) {
    const Contents now = contents("out");
    require(now == fresh || (has_failed && now == old), "the output is neither the old nor the new");
    if (fs::exists(".out.partial")) {
      if (!fs::exists(".out.partial/lock")) reset();
      job.run(host, command);
      require(contents("out") == fresh && !fs::exists(".out.partial"), "the next run does not recover");
    }
    if (contents("out") != old) reset();
  };
  const auto run_on = [&] {
    for (; !progress->is_finished; progress->number += step) {
      bool has_failed = false;
      progress->is_in_path = false;
      countdown = progress->number;
      try {
        job.run(host, command);
      } catch (const std::exception&) {
        has_failed = true;
      }
      progress->is_finished = countdown.exchange(-1) >= 0;
      require(!progress->is_finished || !has_failed, "the job no longer succeeds");
      require_recovery(has_failed);
    }
    _exit(EXIT_SUCCESS);
  };

  long crashes = 0;
  for (int status = 0;; ++crashes, progress->number += step) {
    if (fork() == 0) run_on();
    wait(&status);
    if (status == 0) break;
    require(progress->is_in_path && !(WIFEXITED(status) && WEXITSTATUS(status) == EXIT_FAILURE), "the process ended");
    require_recovery(true);
  }
  require(sources == std::pair(contents("model"), contents("ranks")), "the source has changed");
  std::cout << progress->number - 1 << " " << crashes << "\n";
}

}  // namespace

void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  if (countdown < 0 || countdown-- != 0) return std::malloc(size);
  progress->is_in_path = is_called_by_path();
  return nullptr;
}

void* operator new(std::size_t size) {
  void* memory = operator new(size, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { operator delete(memory); }

int main(int argc, char** argv) try {
  progress = new (mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Progress;
  sweep(argc > 1 ? argv[1] : "", argc > 2 ? std::stol(argv[2]) : 1);
} catch (const std::exception& problem) {
  std::cerr << problem.what() << "\n";
  return 1;
}
