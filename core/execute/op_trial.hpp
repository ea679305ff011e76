// One random test of an op: its kernel, run rank by rank as its rule says, must give the whole result.
#pragma once

#include <shardwright/op.hpp>
#include <string>

namespace shardwright {

/// The outcome of one random case.
struct Trial {
  /// Empty if it passed.
  std::string failure{};
  /// For finding the smallest that fails.
  std::int64_t size = 0;
  /// Whether anything was cut. A trial that cuts nothing shows little.
  bool was_cut = false;
};

/// For a gradient, the whole result is also held to finite differences of the forward kernel. An op with no backward
/// kernel passes that direction with nothing cut.
Trial try_op(const Op& op, Direction direction, std::uint32_t seed);

}  // namespace shardwright
