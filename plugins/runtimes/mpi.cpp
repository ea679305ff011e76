// The processes that mpirun started.
#include <mpi.h>

#include <algorithm>
#include <cstdlib>
#include <shardwright/plugin.hpp>
#include <shardwright/runtime.hpp>

namespace {
using namespace shardwright;

/// MPI counts in ints.
constexpr std::size_t max_message_bytes = std::size_t{1} << 30;

/// A program that embeds Shardwright may have done this already, and then ends MPI itself too.
void start_mpi() {
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) return;
  int granted = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &granted);
  std::atexit([] {
    int ended = 0;
    MPI_Finalized(&ended);
    if (ended == 0) MPI_Finalize();
  });
}

/// MPI's own errors keep their default handler, which ends the whole job.
class Processes final : public World {
 public:
  Processes() {
    start_mpi();
    MPI_Comm_dup(MPI_COMM_WORLD, &communicator_);
    MPI_Comm_size(communicator_, &size_);
    MPI_Comm_rank(communicator_, &own_);
  }
  ~Processes() override { MPI_Comm_free(&communicator_); }
  Processes(const Processes&) = delete;
  Processes& operator=(const Processes&) = delete;

  std::size_t processes() const override { return static_cast<std::size_t>(size_); }
  std::size_t process() const override { return static_cast<std::size_t>(own_); }

  std::vector<std::string> exchange(std::vector<std::string> outgoing) override {
    std::vector<std::uint64_t> sending(processes());
    std::vector<std::uint64_t> coming(processes());
    std::ranges::transform(outgoing, sending.begin(), &std::string::size);
    MPI_Alltoall(sending.data(), 1, MPI_UINT64_T, coming.data(), 1, MPI_UINT64_T, communicator_);

    std::vector<std::string> incoming(processes());
    std::vector<MPI_Request> requests;
    const auto post = [&](std::string& bytes, int peer, auto start) {
      for (std::size_t at = 0; at < bytes.size(); at += max_message_bytes) {
        start(bytes.data() + at, static_cast<int>(std::min(max_message_bytes, bytes.size() - at)), MPI_BYTE, peer, 0,
              communicator_, &requests.emplace_back());
      }
    };
    for (int peer = 0; peer < size_; ++peer) {
      incoming[peer].resize(coming[peer]);
      post(incoming[peer], peer, MPI_Irecv);
      post(outgoing[peer], peer, MPI_Isend);
    }
    MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
    return incoming;
  }

 private:
  MPI_Comm communicator_{};
  int size_ = 1;
  int own_ = 0;
};

class Mpi final : public Runtime {
 public:
  Readiness readiness() const override {
    return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr ? Readiness::launched : Readiness::on_request;
  }
  std::unique_ptr<World> join() const override { return std::make_unique<Processes>(); }
};

}  // namespace

SHARDWRIGHT_PLUGIN("mpi", registry) { registry.add<Mpi>("mpi"); }
