// Whether two computations of one tensor differ by more than rounding explains (docs/running.md).
#pragma once

#include <string>
#include <vector>

#include "execute/cluster.hpp"

namespace shardwright {

struct Comparison {
  /// The largest absolute error. NaN if a value is not finite.
  double error = 0;
  /// The largest error as a share of its tolerance. Above 1, the tensors differ.
  double severity = 0;
  /// The tolerance, the rank and the element at which that was reached.
  double tolerance = 0;
  std::int64_t rank = 0;
  Shape index{};

  bool agrees() const { return severity <= 1; }
};

struct ModuleComparison {
  std::string path;
  Comparison comparison;
};

/// The error that f32 sums of `terms` terms may have, as a share of the largest value in their row.
double relative_tolerance(double terms);

/// Compares every rank's part with `expected`, which is f32.
Comparison compare(const std::vector<Held>& parts, const HostTensor& expected, double relative);

}  // namespace shardwright
