#include "pipeline/calibration.hpp"

#include <fmt/format.h>

#include <cmath>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "pipeline/least_squares.hpp"

namespace shardwright::pipeline {
namespace {

double unexplained_mb(const LayerSizes& sizes, const PeakReading& reading) {
  double rest = reading.peak_mb - sizes.constant_mb.value_or(0);
  for (const auto& [kind, activation_mb] : sizes.activation_mb) {
    rest -= static_cast<double>(reading.layers[kind]) *
            (sizes.parameter_mb + static_cast<double>(reading.in_flight) * activation_mb);
  }
  return rest;
}

}  // namespace

LayerSizes fit_layer_sizes(const DryRuns& runs) {
  const auto column = [&](const auto& term) {
    Column values;
    for (const PeakReading& reading : runs.inner) values.push_back(static_cast<double>(term(reading)));
    return values;
  };
  std::vector<Column> columns;
  // One that those before it already span is left out.
  const auto add = [&](Column next) {
    columns.push_back(std::move(next));
    const bool is_new = are_independent(columns);
    if (!is_new) columns.pop_back();
    return is_new;
  };
  std::vector<std::string> undetermined;
  if (!add(column([](const PeakReading& r) { return total(r.layers); }))) undetermined.emplace_back("parameters");
  std::vector<Recompute> kinds;
  for (const Recompute kind : recompute_kinds) {
    const Column held = column([&](const PeakReading& r) { return r.in_flight * r.layers[kind]; });
    if (std::ranges::count(held, 0) == std::ssize(held) && runs.first.layers[kind] + runs.last.layers[kind] == 0)
      continue;
    kinds.push_back(kind);
    if (!add(held)) undetermined.push_back(fmt::format("activations with `{}`", name_of(kind)));
  }
  if (!undetermined.empty()) {
    throw Error("the runs do not determine a layer's " + join(undetermined, " or "),
                {.cause = fmt::format("there are {} sizes to fit, and only {} of the {} inner peaks are independent",
                                      kinds.size() + 1, kinds.size() + 1 - undetermined.size(), runs.inner.size()),
                 .works = "peaks of more inner stages or runs, which differ in how many layers have each kind"});
  }
  const bool has_constant = add(Column(runs.inner.size(), 1));
  const Column weights = least_squares(columns, column([](const PeakReading& r) { return r.peak_mb; }));
  // A size that is truly 0 must not come out negative by rounding.
  const auto tidy = [](double mb) { return std::round(mb * 1e6) / 1e6 + 0.0; };
  LayerSizes sizes;
  sizes.parameter_mb = weights.front();
  for (std::size_t k = 0; k < kinds.size(); ++k) sizes.activation_mb[kinds[k]] = weights[k + 1];
  if (has_constant) sizes.constant_mb = weights.back();
  sizes.head_mb = tidy(unexplained_mb(sizes, runs.first));
  sizes.tail_mb = tidy(unexplained_mb(sizes, runs.last));
  for (const PeakReading& reading : runs.inner)
    sizes.residual_mb = std::max(sizes.residual_mb, tidy(std::abs(unexplained_mb(sizes, reading))));
  sizes.parameter_mb = tidy(sizes.parameter_mb);
  for (auto& entry : sizes.activation_mb) entry.second = tidy(entry.second);
  if (has_constant) sizes.constant_mb = tidy(*sizes.constant_mb);
  return sizes;
}

}  // namespace shardwright::pipeline
