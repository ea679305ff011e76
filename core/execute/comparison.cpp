#include "execute/comparison.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "transfer/runs.hpp"

namespace shardwright {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr std::int64_t least_scaled_elements = 16;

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
  const std::int64_t width = expected.shape.empty() ? 1 : std::max<std::int64_t>(1, expected.shape.back());
  // One scale for each token: some models have a few activations thousands of times larger than the rest. A few sums
  // may all happen to be near 0, though their terms are not, so narrow rows share a scale with their neighbours.
  const std::int64_t row = (least_scaled_elements + width - 1) / width * width;
  std::vector<float> scales(std::max<std::size_t>(1, right.size() / static_cast<std::size_t>(row)),
                            std::numeric_limits<float>::min());
  const auto scale_at = [&](std::int64_t i) -> float& { return scales[std::min(i / row, std::ssize(scales) - 1)]; };
  for (std::int64_t i = 0; i < std::ssize(right); ++i) scale_at(i) = std::max(scale_at(i), std::fabs(right[i]));

  Comparison worst;
  for (const Held& part : parts) {
    if (count(part.region) == 0) continue;
    const std::span<const float> got = part.values.as<float>();
    Runs(part.region, part.region, whole(expected.shape)).for_each([&](Runs::Run run) {
      for (std::int64_t i = 0; i < run.size; ++i) {
        const double error = std::fabs(double{got[run.from + i]} - right[run.to + i]);
        if (error == 0 || std::isnan(worst.error)) continue;
        const double tolerance = relative * scale_at(run.to + i);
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
