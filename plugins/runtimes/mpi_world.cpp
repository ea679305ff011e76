// The only code that is linked with MPI. A job that joins other processes loads it.
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <optional>
#include <shardwright/error.hpp>
#include <shardwright/runtime.hpp>
#include <thread>

namespace {
using namespace shardwright;

/// MPI counts in ints.
constexpr std::size_t max_message_bytes = std::size_t{1} << 30;

constexpr const char* patience_variable = "SHARDWRIGHT_MPI_WAIT";

long number_in(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? 0 : std::clamp(std::strtol(value, nullptr, 10), 0L, 1'000'000L);
}

/// More processes take longer to meet.
std::chrono::seconds patience() {
  const long chosen = number_in(patience_variable);
  const long processes = std::max(number_in("OMPI_COMM_WORLD_SIZE"), number_in("SLURM_STEP_NUM_TASKS"));
  return std::chrono::seconds(chosen > 0 ? chosen : 30 + processes / 2);
}

/// MPI_Init waits for every process, without a limit, and cannot be interrupted. So it gets a thread that can be left
/// behind. MPI wants the same thread to call MPI_Finalize.
class MpiThread {
 public:
  MpiThread()
      : thread_([signals = signals_] {
          int granted = 0;
          MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &granted);
          signals->started.set_value();
          signals->ending.get_future().wait();
          int ended = 0;
          MPI_Finalized(&ended);
          if (ended == 0) MPI_Finalize();
        }) {}
  ~MpiThread() {
    signals_->ending.set_value();
    has_started({}) ? thread_.join() : thread_.detach();
  }
  MpiThread(const MpiThread&) = delete;
  MpiThread& operator=(const MpiThread&) = delete;

  bool has_started(std::chrono::seconds wait) const { return started_.wait_for(wait) == std::future_status::ready; }

 private:
  struct Signals {
    std::promise<void> started;
    std::promise<void> ending;
  };

  std::shared_ptr<Signals> signals_ = std::make_shared<Signals>();
  std::future<void> started_ = signals_->started.get_future();
  std::thread thread_;
};

/// A program that embeds Shardwright may have done this already, and then ends MPI itself too.
void start_mpi() {
  int started = 0;
  MPI_Initialized(&started);
  static std::optional<MpiThread> own;
  if (!own && started != 0) return;
  if (!own) own.emplace();
  if (!own->has_started(patience())) {
    throw Error("the other MPI processes did not join within " + std::to_string(patience().count()) + " s",
                {.cause = "every process of the launch has to run this command",
                 .works = std::string("--runtime threads, to work alone; or ") + patience_variable +
                          "=SECONDS, to wait longer"});
  }
  // At exit this comes before the handlers that MPI registered as it started.
  [[maybe_unused]] static const int registered = std::atexit([] { own.reset(); });
}

/// MPI's own errors keep their default handler, which ends the whole job.
class Processes final : public World {
 public:
  Processes() {
    start_mpi();
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
    if (size_ == 1 && number_in("SLURM_STEP_NUM_TASKS") > 1 && number_in("OMPI_COMM_WORLD_SIZE") == 0) {
      throw Error("srun started several tasks, but MPI sees each of them alone",
                  {.works = "srun --mpi=pmix, or mpirun"});
    }
    MPI_Comm_dup(MPI_COMM_WORLD, &communicator_);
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

}  // namespace

extern "C" SHARDWRIGHT_API World* shardwright_join_mpi() { return new Processes; }
