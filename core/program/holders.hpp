// Which ranks hold the same indices of a dim that is cut.
#pragma once

#include <shardwright/spec.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct Holders {
  std::vector<std::string> axes{};
  /// Each set of ranks that have an index in common, by their places along `axes`. Empty if no index is held twice.
  std::vector<std::vector<std::int64_t>> groups{};
  /// The most indices that one rank has in common with others.
  std::int64_t shared = 0;
};

Holders holders_of(const std::vector<Cut>& cuts, std::int64_t size, const Mesh& mesh);

}  // namespace shardwright
