// A small random call of an op or a layer, from which `plugins --test` makes its cases.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <shardwright/data.hpp>
#include <shardwright/region.hpp>
#include <vector>

namespace shardwright {

struct Example {
  std::vector<Shape> inputs;
  Data attributes{};
  /// The inputs that hold ids, each with the number that they stay below.
  std::map<std::size_t, std::int64_t> ids{};
  /// The inputs whose floats must be above 0.
  std::vector<std::size_t> positive{};
};

/// Picks a number from `least` to `most`.
using Pick = std::function<std::int64_t(std::int64_t least, std::int64_t most)>;

}  // namespace shardwright
