// A mode that is registered twice. A table does not know who added what, so the registry names the plugins.
#pragma once

#include <shardwright/error.hpp>
#include <string>

namespace shardwright {

/// The name under which the registry records a mode.
inline std::string mode_claim(const std::string& kind, const std::string& pattern, const std::string& mode) {
  return kind + "/" + pattern + "/" + mode;
}

struct ModeClash final : Error {
  explicit ModeClash(const std::string& name) : Error("the mode " + name + " is already registered"), claim(name) {}
  std::string claim;
};

}  // namespace shardwright
