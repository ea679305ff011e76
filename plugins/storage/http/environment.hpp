// Settings in environment variables.
#pragma once

#include <cstdlib>
#include <string>

namespace shardwright::http {

/// Empty if the variable is not set.
inline std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace shardwright::http
