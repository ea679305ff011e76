#include "execute/comparison.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "transfer/runs.hpp"

namespace shardwright {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

Shape index_at(std::int64_t element, const Shape& shape) {
  Shape index(shape.size());
  for (std::size_t d = shape.size(); d-- > 0; element /= shape[d]) index[d] = element % shape[d];
  return index;
}

}  // namespace

double relative_tolerance(double terms) {
  // Rounding errors add up like a random walk. The factor is the margin for the worst of millions of elements.
  return 8 * double{std::numeric_limits<float>::epsilon()} * std::sqrt(std::max(terms, 64.0));
}

Comparison compare(const std::vector<Held>& parts, const HostTensor& expected, double relative) {
  const std::span<const float> right = expected.as<float>();
  const std::int64_t row = expected.shape.empty() ? 1 : std::max<std::int64_t>(1, expected.shape.back());
  // One scale for each token: some models have a few activations thousands of times larger than the rest.
  std::vector<float> scales(right.size() / static_cast<std::size_t>(row), std::numeric_limits<float>::min());
  for (std::size_t i = 0; i < right.size(); ++i) scales[i / row] = std::max(scales[i / row], std::fabs(right[i]));

  Comparison worst;
  for (const Held& part : parts) {
    if (count(part.region) == 0) continue;
    const std::span<const float> got = part.values.as<float>();
    Runs(part.region, part.region, whole(expected.shape)).for_each([&](Runs::Run run) {
      for (std::int64_t i = 0; i < run.size; ++i) {
        const double error = std::fabs(double{got[run.from + i]} - right[run.to + i]);
        if (error == 0 || std::isnan(worst.error)) continue;
        const double tolerance = relative * scales[(run.to + i) / row];
        const double severity = std::isfinite(error) ? error / tolerance : infinity;
        worst.error = std::isfinite(error) ? std::max(worst.error, error) : std::numeric_limits<double>::quiet_NaN();
        if (severity > worst.severity)
          worst = {worst.error, severity, tolerance, part.rank, index_at(run.to + i, expected.shape)};
      }
    });
  }
  return worst;
}

}  // namespace shardwright
