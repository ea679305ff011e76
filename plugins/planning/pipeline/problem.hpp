// What is to be balanced, and a plan for it. Memory is in MB; time is in any one unit, for one micro-batch.
#pragma once

#include <array>
#include <cstdint>
#include <shardwright/recompute.hpp>
#include <string>
#include <vector>

namespace shardwright::pipeline {

inline constexpr std::int64_t max_layers = 1024;

/// What runs before the first body layer, or after the last. It keeps no activations.
struct EndLayer {
  double forward_time = 0;
  double backward_time = 0;
  double parameter_mb = 0;
};

/// A run of equal layers. The figures are for one of them.
struct Body {
  std::string name;
  std::int64_t layers = 0;
  double forward_time = 0;
  /// All that stays resident: weights, gradients and optimizer state.
  double parameter_mb = 0;
  RecomputeProfile recompute;
};

struct Problem {
  EndLayer head;
  std::vector<Body> bodies;
  EndLayer tail;
  double constant_mb = 0;
  double limit_mb = 0;

  std::int64_t layers() const;
  /// For each layer in running order, the index of its body.
  std::vector<std::size_t> body_of_each_layer() const;
};

/// A value for each kind of recomputation.
template <class T>
struct ByKind {
  std::array<T, recompute_kinds.size()> values{};

  T& operator[](Recompute kind) { return values[static_cast<std::size_t>(kind)]; }
  const T& operator[](Recompute kind) const { return values[static_cast<std::size_t>(kind)]; }
  bool operator==(const ByKind&) const = default;
};

using KindCounts = ByKind<std::int64_t>;
std::int64_t total(const KindCounts& counts);

struct StagePlan {
  /// [cell, in running order][body]
  std::vector<std::vector<KindCounts>> cells;

  /// One cell's layers, of all bodies together.
  KindCounts kinds_in(std::size_t cell) const;
  bool operator==(const StagePlan&) const = default;
};

/// A cell's layers in running order, each with its kind.
using CellKinds = std::vector<Recompute>;
/// The plan that lays the problem's layers into cells of these sizes and kinds.
StagePlan plan_from(const Problem& problem, const std::vector<CellKinds>& cells);
/// The reverse. Of a body's layers in a cell, the most recomputed come first.
std::vector<CellKinds> cells_of(const StagePlan& plan);

/// The first and last cell have the head and the tail to run, and may hold nothing else.
inline constexpr std::int64_t end_cells = 2;
inline int fewest_layers(std::size_t cell, std::size_t cells) { return cell == 0 || cell + 1 == cells ? 0 : 1; }

/// Throws if there are too many layers, or too few for the cells.
void require_fillable(const Problem& problem, std::size_t cells);

/// Cell sizes that differ by at most one, the earliest taking the remainder.
std::vector<int> even_sizes(const Problem& problem, std::size_t cells);

}  // namespace shardwright::pipeline
