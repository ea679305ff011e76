// The processes that run one job together. Alone, a process is a group of one.
#pragma once

#include <memory>
#include <shardwright/runtime.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// All processes make the same calls in the same order. One that fails calls fail() in place of its next.
class ProcessGroup {
 public:
  explicit ProcessGroup(std::unique_ptr<World> world = nullptr) : world_(std::move(world)) {}

  std::size_t size() const { return world_ ? world_->processes() : 1; }
  std::size_t index() const { return world_ ? world_->process() : 0; }
  bool is_first() const { return index() == 0; }

  /// Throws if another process has failed.
  std::vector<std::string> exchange(std::vector<std::string> outgoing);
  /// On the first process, what each gave.
  std::vector<std::string> gather(std::string bytes);
  /// What the first process gave.
  std::string broadcast(const std::string& bytes);

  /// Tells the others, unless the failure came from them.
  void fail(const std::string& message);

 private:
  std::unique_ptr<World> world_;
  bool has_failed_ = false;
};

}  // namespace shardwright
