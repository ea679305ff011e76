#include "cost/runs/fit.hpp"

#include <numeric>
#include <set>
#include <shardwright/text.hpp>

#include "pipeline/least_squares.hpp"

namespace shardwright::cost {
namespace {

using Evidence = Constant::Evidence;

// How far, as a share, a measurement may be expected to lie from a perfect estimate.
constexpr double least_step_noise = 0.02;
constexpr double allocated_noise = 0.01;
constexpr double reserved_noise = 0.05;
constexpr double limit_noise = 0.02;

constexpr int max_iterations = 30;

/// What one trainer's kernels and clusters reach differs from one GPU to the next.
constexpr std::array<std::string_view, 4> by_gpu{"matmul_efficiency", "attention_efficiency", "fp8_efficiency",
                                                 "network_efficiency"};

/// Squared, it grows only in proportion to a large miss, so that a few odd runs cannot drag the fit along.
double tempered(double miss) { return std::copysign(std::sqrt(2 * (std::hypot(1, miss) - 1)), miss); }

/// Squared, it is logistic regression's loss for a run that lies `margin` on the right side of the limit.
double misplaced(double margin) {
  constexpr double farthest = 8;
  const double loss = std::log1p(std::exp(-std::max(margin, -farthest)));
  return std::sqrt(2 * loss);
}

double squared(const std::vector<double>& values) {
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
}

}  // namespace

Fit::Fit(Evidence evidence, std::vector<Observation> observations)
    : evidence_(evidence), observations_(std::move(observations)) {
  std::set<std::string> gpus;
  std::map<std::size_t, double> group_sizes;
  for (const Observation& one : observations_) {
    gpus.insert(one.run->training.gpu.name);
    ++group_sizes[one.group];
  }
  Estimate quick;
  for (const Observation& one : observations_) {
    const Run& run = *one.run;
    weights_.push_back(evidence != Evidence::time ? 1 : std::pow(group_sizes[one.group], -0.25));
    std::vector<std::size_t>& used = uses_.emplace_back();
    for (const Constant& constant : constants()) {
      // A constant of 0 is something that the trainer does not do.
      if (constant.evidence != evidence || run.training.profile.*constant.value == 0) continue;
      std::string owner = gpus.size() > 1 && contains(by_gpu, constant.name) ? run.training.gpu.name : "";
      for (const std::string& variant : run.variants) {
        if (run.trainer->sets(variant, constant)) owner = variant;
      }
      used.push_back(unknown_for(constant, owner));
    }
    if (evidence != Evidence::time) continue;
    Training usual = run.training;
    apply(Offsets(unknowns_.size()), uses_.size() - 1, usual.profile);
    estimate_quickly(run.placed, usual, quick);
    stalls_.push_back(run.estimator->estimate(run.placed, usual).time.total() / quick.time.total());
  }
}

std::size_t Fit::unknown_for(const Constant& constant, const std::string& variant) {
  const auto known = std::ranges::find_if(
      unknowns_, [&](const Unknown& one) { return one.constant == &constant && one.variant == variant; });
  if (known != unknowns_.end()) return known - unknowns_.begin();
  const std::size_t base = variant.empty() ? unknowns_.size() : unknown_for(constant, "");
  unknowns_.push_back({&constant, variant, base});
  return unknowns_.size() - 1;
}

double Fit::value_of(const Offsets& offsets, std::size_t unknown) const {
  static constexpr TrainerProfile usual;
  const auto& [constant, variant, base] = unknowns_[unknown];
  const double offset = offsets[base] + (base == unknown ? 0 : offsets[unknown]);
  const double factor = std::exp(constant->spread * std::clamp(offset, -8.0, 8.0));
  const double start = usual.*constant->value;
  return constant->domain == Constant::Domain::share ? start * factor / (1 - start + start * factor) : start * factor;
}

void Fit::apply(const Offsets& offsets, std::size_t observation, TrainerProfile& profile) const {
  for (const std::size_t unknown : uses_[observation])
    profile.*unknowns_[unknown].constant->value = value_of(offsets, unknown);
}

std::vector<double> Fit::residuals(const Offsets& offsets, const Sample& sample) const {
  std::vector<double> values;
  for (std::size_t unknown = 0; unknown < unknowns_.size(); ++unknown) values.push_back(value_of(offsets, unknown));
  // The offsets themselves hold each constant near its default.
  std::vector<double> all = offsets;
  Estimate estimate;
  Training training;
  for (const std::size_t number : sample.chosen) {
    const Observation& one = observations_[number];
    training = one.run->training;
    for (const std::size_t unknown : uses_[number])
      training.profile.*unknowns_[unknown].constant->value = values[unknown];
    estimate_quickly(one.run->placed, training, estimate);
    const auto compare = [&](double estimated, double measured, double noise) {
      if (measured > 0) all.push_back(weights_[number] * tempered(std::log(estimated / measured) / noise));
    };
    if (evidence_ == Evidence::time) {
      compare(stalls_[number] * estimate.time.total(), one.step_s, sample.step_noise);
      continue;
    }
    compare(estimate.allocated(), one.allocated_bytes, allocated_noise);
    compare(estimate.peak().needed() - training.profile.context_gib * gib, one.reserved_bytes, reserved_noise);
    const double room = std::log(training.gpu.memory_bytes / estimate.peak().needed()) / limit_noise;
    if (one.survived) all.push_back(misplaced(*one.survived ? room : -room));
  }
  return all;
}

/// Gauss and Newton's, with slopes by differences.
std::vector<double> Fit::step_from(const Offsets& offsets, const std::vector<double>& now, const Sample& sample) const {
  constexpr double nudge = 1e-4;
  // They are independent, since each unknown has a residual of its own.
  std::vector<pipeline::Column> columns;
  for (std::size_t unknown = 0; unknown < offsets.size(); ++unknown) {
    Offsets nudged = offsets;
    nudged[unknown] += nudge;
    std::vector<double> slopes = residuals(nudged, sample);
    for (std::size_t r = 0; r < slopes.size(); ++r) slopes[r] = (now[r] - slopes[r]) / nudge;
    columns.push_back(std::move(slopes));
  }
  return pipeline::least_squares(columns, now);
}

Fit::Offsets Fit::solve(const std::vector<std::size_t>& chosen, Work& work) const {
  Sample sample{chosen, least_step_noise};
  Offsets offsets = descend(Offsets(unknowns_.size()), sample, work);
  if (evidence_ != Evidence::time) return offsets;
  // Where the times scatter widely, they are weaker evidence against the defaults.
  double scatter = 0;
  Estimate estimate;
  for (const std::size_t number : chosen) {
    const Observation& one = observations_[number];
    Training training = one.run->training;
    apply(offsets, number, training.profile);
    estimate_quickly(one.run->placed, training, estimate);
    scatter += std::abs(std::log(stalls_[number] * estimate.time.total() / one.step_s));
  }
  sample.step_noise = std::max(least_step_noise, scatter / static_cast<double>(chosen.size()));
  return descend(offsets, sample, work);
}

Fit::Offsets Fit::descend(Offsets offsets, const Sample& sample, Work& work) const {
  constexpr double least_progress = 3e-4;
  constexpr int max_halvings = 6;
  std::vector<double> now = residuals(offsets, sample);
  for (int iteration = 0; iteration < max_iterations; ++iteration) {
    work.advance(0);
    const double before = squared(now);
    std::vector<double> step = step_from(offsets, now, sample);
    for (int halvings = 0; halvings < max_halvings; ++halvings) {
      Offsets next = offsets;
      for (std::size_t u = 0; u < next.size(); ++u) next[u] += std::ldexp(step[u], -halvings);
      std::vector<double> then = residuals(next, sample);
      if (!(squared(then) < before)) continue;
      offsets = std::move(next);
      now = std::move(then);
      break;
    }
    if (squared(now) > (1 - least_progress) * before) break;
  }
  return offsets;
}

Data Fit::keys(const Offsets& offsets) const {
  Data all;
  Data variants;
  for (std::size_t unknown = 0; unknown < unknowns_.size(); ++unknown) {
    const auto& [constant, variant, base] = unknowns_[unknown];
    // No run bears on it, so the profile that is extended keeps its say.
    if (offsets[unknown] == 0) continue;
    Data& table = variant.empty() ? all : variants.set(variant, variants[variant]);
    table.set(constant->name, value_of(offsets, unknown));
  }
  if (!variants.is_null()) all.set("with", std::move(variants));
  return all;
}

}  // namespace shardwright::cost
