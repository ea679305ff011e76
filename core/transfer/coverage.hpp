// Which pieces of a tensor are needed, which repeat others, and whether any element is in none.
#pragma once

#include <optional>
#include <shardwright/format.hpp>
#include <vector>

namespace shardwright {

struct Coverage {
  /// Compared with the pieces before it. A piece can be both, where ranks share some KV heads.
  struct Role {
    bool adds = false;
    bool repeats = false;
  };

  std::vector<Role> roles;
  /// The index of the first element that no piece holds.
  std::optional<Shape> gap;
};

Coverage coverage_of(const StoredTensor& tensor);

}  // namespace shardwright
