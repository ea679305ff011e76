// The copies that take a tensor from one spec to another: intersections of ranges, as between checkpoints.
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
    /// Which of `cells`, and which of its elements in row-major order.
    std::size_t cell;
    Range elements;
    /// Whether it is combined with what the copies before it left.
    bool combines = false;
  };

  /// Regions that every rank holds, and wants, either wholly or not at all.
  std::vector<Region> cells;
  /// From the old arrays to the new.
  std::vector<Copy> collect;
  /// Afterwards, between the new arrays.
  std::vector<Copy> spread;
  /// How many terms make up each element.
  std::int64_t terms = 1;
};

/// `to` may be partial only over axes that `from` is.
Redistribution plan_redistribution(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh);

/// Whether every rank holds the same under both specs.
bool lie_alike(const Shape& shape, const Spec& a, const Spec& b, const Mesh& mesh);

struct Collective {
  /// all_reduce, reduce_scatter, all_gather, all_to_all or send.
  std::string kind;
  std::vector<std::string> axes;
};

/// The usual names for what a redistribution does. Empty if each rank only keeps a part of what it has.
std::vector<Collective> collectives_between(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh);

}  // namespace shardwright
