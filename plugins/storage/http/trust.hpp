// Which certificates a server's must lead to.
#pragma once

#include <string>
#include <vector>

namespace shardwright::http {

/// Either may be empty.
struct Trust {
  std::string file{};
  std::string folder{};
};

/// By the first of `variables` that is set, else `configured`, else the usual variables, else the system's bundle.
Trust find_trust(const std::vector<std::string>& variables, const std::string& configured);

}  // namespace shardwright::http
