// How the processes of one job reach each other. Ranks are dealt over the processes, and run on their threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <shardwright/extension.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// One process's end of the connection. Only the thread that runs the job calls it.
class SHARDWRIGHT_API World {
 public:
  virtual ~World();

  virtual std::size_t processes() const = 0;
  virtual std::size_t process() const = 0;
  /// Sends `outgoing[p]` to process p, and returns what each process sent here. All processes call it together.
  /// Every collective is built on this, and so is the spreading of an error, which is why no failure can hang.
  virtual std::vector<std::string> exchange(std::vector<std::string> outgoing) = 0;
};

class SHARDWRIGHT_API Runtime : public Extension {
 public:
  static constexpr std::string_view category = "runtime";

  enum class Readiness : std::uint8_t {
    /// Only if a job names it.
    on_request,
    /// It needs no launcher, so it can be the default.
    always,
    /// Its launcher started this process.
    launched,
  };

  ~Runtime() override;
  virtual Readiness readiness() const = 0;
  virtual std::unique_ptr<World> join() const = 0;
};

}  // namespace shardwright
