#include "base/machine.hpp"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <shardwright/text.hpp>
#include <string>

namespace shardwright {

std::int64_t total_memory_bytes() {
  std::int64_t bytes = std::int64_t{::sysconf(_SC_PHYS_PAGES)} * ::sysconf(_SC_PAGESIZE);
  // A group's parents limit it too, and a container sees its own group as the root.
  const auto limit_by = [&](const std::string& root, std::filesystem::path group, const char* name) {
    for (;; group = group.parent_path()) {
      if (std::int64_t limit = 0; std::ifstream(root + (group / name).string()) >> limit)
        bytes = std::min(bytes, limit);
      if (!group.has_relative_path()) return;
    }
  };
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, group);) {
    if (controllers.empty()) limit_by("/sys/fs/cgroup", group, "memory.max");
    if (contains(split(controllers, ','), "memory")) limit_by("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes");
  }
  return bytes;
}

}  // namespace shardwright
