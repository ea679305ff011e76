// Running commands from code. A job holds the settings that a job file does (docs/job-file.md).
//
//   Job job;
//   job.set({{"model", "models/llama"}, {"mesh", {{"tp", 4}}}, {"output", {{"path", "out/tp4"}}}});
//   const Host host(job.host_options());
//   job.run(host, "split");
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <shardwright/account.hpp>
#include <shardwright/data.hpp>
#include <shardwright/host.hpp>
#include <string>

namespace shardwright {

struct Result {
  /// False if the answer is no: a difference was found, or nothing fits.
  bool ok = true;
  /// What `--json` prints. In a job of several processes only the first has the data and the text, and hears the notes.
  Data data{};
  /// The same, for people.
  std::string text{};
};

/// The library never prints. Each callback is optional, and is called by one thread at a time.
struct Callbacks {
  std::function<void(const std::string& text)> note{};
  std::function<void(const std::string& task, std::int64_t done_bytes, std::int64_t total_bytes)> progress{};
  /// Polled during long work. Returning true makes the job throw Cancelled.
  std::function<bool()> cancelled{};
  /// The same, except that a write keeps what it has finished, and the same job then goes on from there.
  std::function<bool()> preempted{};
  /// Told each result of `run` as soon as its step ends.
  std::function<void(const std::string& command, const Result& result)> step{};
  /// For `propagate`: fetches the next request, or returns false; and takes each answer as soon as it is known.
  std::function<bool(std::string& line)> read_line{};
  std::function<void(const std::string& line)> write_line{};
  /// Told what a command changed and left out, once it has written. Without this, `note` hears it as text.
  std::function<void(const Account& account)> account{};
};

class SHARDWRIGHT_API Job {
 public:
  Job();
  Job(const Job& other);
  Job& operator=(const Job& other);
  ~Job();

  /// Adds a job file's settings. Its paths are relative to the file. Its keys are checked when they are asked for.
  void load(const std::filesystem::path& file);
  /// Adds settings, which win over any file's and any earlier ones. Unknown keys throw; but a whole table that is
  /// unknown may be a plugin's, and throws only when the job meets a host.
  void set(const Data& settings);

  /// All settings together.
  Data settings() const;
  /// The same, with the tables of the host's plugins checked too: as `command` defines them, if it does.
  Data settings(const Host& host, const std::string& command = {}) const;
  /// The plugins that the job asks for.
  HostOptions host_options() const;
  /// Runs one command; "run" runs the job's steps.
  Result run(const Host& host, const std::string& command, const Callbacks& callbacks = {}) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright
