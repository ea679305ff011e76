// One random test of an op: its kernel, run rank by rank as its rule says, must give the whole result.
#pragma once

#include <memory>
#include <random>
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

/// The same numbers for a seed with any standard library, whose distributions may differ.
inline Pick seeded_pick(std::uint32_t seed) {
  return [random = std::make_shared<std::mt19937>(seed)](std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>((*random)() % static_cast<std::uint64_t>(most - least + 1));
  };
}

/// For a gradient, the whole result is also held to finite differences of the forward kernel. An op with no backward
/// kernel passes that direction with nothing cut.
Trial try_op(const Op& op, Direction direction, std::uint32_t seed);

}  // namespace shardwright
