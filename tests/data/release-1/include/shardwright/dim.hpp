// A dimension of a parameter: its size, and where it may be cut.
#pragma once

#include <cstdint>
#include <shardwright/spec.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct SHARDWRIGHT_API Dim {
  std::int64_t size = 0;
  Grain grain{};
  /// What the units are called in messages.
  std::string noun = "units";

  /// `count` units of `width` elements, each of which stays on one rank.
  static Dim of_units(std::int64_t count, std::int64_t width, std::string noun);
  /// Units that follow another dim's: a rank holds those that its units of `leader` use.
  static Dim following(const Dim& leader, std::int64_t count, std::int64_t width);
  /// Dims stored end to end, or taking turns `rounds` times. Each is cut on its own.
  static Dim fused(const std::vector<Dim>& dims, std::int64_t rounds = 1);
};

}  // namespace shardwright
