#include "base/process_group.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <utility>

namespace shardwright {
namespace {

// The last byte of every message.
constexpr char fine = 0;
constexpr char failed = 1;

}  // namespace

std::vector<std::string> ProcessGroup::exchange(std::vector<std::string> outgoing) {
  if (!world_) return outgoing;
  for (std::string& bytes : outgoing) bytes.push_back(fine);
  std::vector<std::string> incoming = world_->exchange(std::move(outgoing));
  for (std::size_t p = 0; p < incoming.size(); ++p) {
    has_failed_ = incoming[p].back() == failed;
    incoming[p].pop_back();
    if (has_failed_) throw Error(fmt::format("in process {}: {}", p, incoming[p]));
  }
  return incoming;
}

std::vector<std::string> ProcessGroup::gather(std::string bytes) {
  std::vector<std::string> outgoing(size());
  outgoing.front() = std::move(bytes);
  return exchange(std::move(outgoing));
}

std::string ProcessGroup::broadcast(const std::string& bytes) {
  return exchange(std::vector(size(), is_first() ? bytes : std::string())).front();
}

void ProcessGroup::fail(const std::string& message) {
  if (world_ && !std::exchange(has_failed_, true)) world_->exchange(std::vector(size(), message + failed));
}

}  // namespace shardwright
