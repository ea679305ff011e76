// SAPP's YAML of dry-run peaks, and the layer file that a fit to them gives.
#pragma once

#include "pipeline/calibration.hpp"
#include "pipeline/files/layer_file.hpp"

namespace shardwright::pipeline {

/// In this file, nested lists are separate runs and not chunks. The head's and tail's peaks are of the last run.
DryRuns read_dry_runs(const Data& file, const Warn& warn);

/// With the times of the file's `time_config`, which must be there.
Data layer_file_from(const LayerSizes& sizes, const Data& file);

}  // namespace shardwright::pipeline
