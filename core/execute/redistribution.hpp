// The copies by which the ranks carry out a collective.
#pragma once

#include <shardwright/spec.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// A rank receives only what it wants and lacks. Where terms must be combined, each element is combined once, on a
/// rank that wants it, and passed on from there. The ranks that want the same elements share that work.
struct Redistribution {
  struct Copy {
    std::int64_t from;
    std::int64_t to;
    /// Which of `tiles`, and which of its elements in row-major order.
    std::size_t tile;
    Range elements;
    /// Whether it is combined with what the copies before it left.
    bool combines = false;
  };

  std::vector<Region> tiles;
  /// From the old arrays to the new.
  std::vector<Copy> collect;
  /// Afterwards, between the new arrays.
  std::vector<Copy> spread;
  /// How many terms make up each element.
  std::int64_t terms = 1;
};

/// Only ranks that differ along `axes` alone reach each other. Throws if that is not enough.
Redistribution plan_redistribution(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh,
                                   const std::vector<std::string>& axes);

}  // namespace shardwright
