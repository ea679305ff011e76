// Fitting a layer's sizes to the peaks of 1F1B dry runs:
//   peak = constant + layers × parameters + in flight × Σ layers of a kind × its activations
#pragma once

#include <map>
#include <optional>

#include "pipeline/problem.hpp"

namespace shardwright::pipeline {

struct PeakReading {
  KindCounts layers;
  std::int64_t in_flight = 0;
  double peak_mb = 0;
};

struct DryRuns {
  std::vector<PeakReading> inner;
  /// The stages with the head and the tail.
  PeakReading first;
  PeakReading last;
};

/// As fitted, so any may be negative.
struct LayerSizes {
  double parameter_mb = 0;
  std::map<Recompute, double> activation_mb;
  /// Absent if the runs cannot tell it from the other sizes, which then include it.
  std::optional<double> constant_mb;
  /// Without the constant.
  double head_mb = 0;
  double tail_mb = 0;
  /// The largest distance of an inner peak from the fit.
  double residual_mb = 0;
};

/// By least squares. Throws, naming the sizes, if the runs do not determine them.
LayerSizes fit_layer_sizes(const DryRuns& runs);

}  // namespace shardwright::pipeline
