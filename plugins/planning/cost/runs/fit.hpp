// Fitting a trainer's constants to measured runs.
#pragma once

#include "cost/runs/run_table.hpp"

namespace shardwright::cost {

/// A run, and what was measured of it. A figure of 0 was not measured, or cannot be trusted.
struct Observation {
  const Run* run = nullptr;
  double step_s = 0;
  double allocated_bytes = 0;
  double reserved_bytes = 0;
  std::optional<bool> survived{};
  /// Runs of one model on one count of GPUs share a number, and are left out of a fit together.
  std::size_t group = 0;
};

/// The constants of one kind of evidence, for the whole trainer and for those of its variants that the runs use.
class Fit {
 public:
  Fit(Constant::Evidence evidence, std::vector<Observation> observations);

  const std::vector<Observation>& observations() const { return observations_; }

  /// How far each constant lies from its default, or a variant's from the trainer's, in units of its spread.
  using Offsets = std::vector<double>;
  /// Starts from the defaults, whatever the profile holds now, so that runs which are left out have no say at all.
  Offsets solve(const std::vector<std::size_t>& chosen, Work& work) const;

  /// Puts the fitted constants into the profile of one observation's run.
  void apply(const Offsets& offsets, std::size_t observation, TrainerProfile& profile) const;
  /// In the shape of a profile's file.
  Data keys(const Offsets& offsets) const;

 private:
  struct Unknown {
    const Constant* constant;
    /// Empty for the trainer's own.
    std::string variant;
    /// The number of the trainer's own.
    std::size_t base;
  };

  struct Sample {
    const std::vector<std::size_t>& chosen;
    double step_noise;
  };

  std::size_t unknown_for(const Constant& constant, const std::string& variant);
  double value_of(const Offsets& offsets, std::size_t unknown) const;
  std::vector<double> residuals(const Offsets& offsets, const Sample& sample) const;
  std::vector<double> step_from(const Offsets& offsets, const std::vector<double>& now, const Sample& sample) const;
  Offsets descend(Offsets offsets, const Sample& sample, Work& work) const;

  Constant::Evidence evidence_;
  std::vector<Observation> observations_;
  std::vector<Unknown> unknowns_;
  /// For each observation, the unknowns that it depends on.
  std::vector<std::vector<std::size_t>> uses_;
  /// For each observation, the simulated time over the quick one. It hardly depends on the constants.
  std::vector<double> stalls_;
  /// The runs of a group err together, so the more there are, the less the time of each counts.
  std::vector<double> weights_;
};

}  // namespace shardwright::cost
