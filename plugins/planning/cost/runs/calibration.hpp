// From a table of measured runs to a trainer's profile, with the errors that it makes on runs that it has not seen.
#pragma once

#include "cost/runs/run_table.hpp"

namespace shardwright::cost {

struct Calibration {
  /// In the shape of a profile's file, with `checked`.
  Data keys;
  /// For each row, what a fit without its group estimates: `fits`, `est_step_s` and `est_peak_gib`, where there is one.
  Data::List held_out;
};

/// All runs must be of one trainer.
Calibration calibrate(const RunTable& table, Work& work);

}  // namespace shardwright::cost
