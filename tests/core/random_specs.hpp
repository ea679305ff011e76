// Random layouts, and the elements of a region worked out one by one.
#pragma once

#include <shardwright/spec.hpp>

#include "execute/op_trial.hpp"

namespace shardwright::testing {

/// In row-major order.
inline Shape flat_indices(const Shape& shape, const Region& region) {
  Shape flat{0};
  for (std::size_t d = 0; d < shape.size(); ++d) {
    Shape longer;
    for (const std::int64_t outer : flat) {
      for (const Range& range : region[d]) {
        for (std::int64_t i = range.begin; i < range.end; ++i) longer.push_back(outer * shape[d] + i);
      }
    }
    flat = longer;
  }
  return flat;
}

/// Plain, by heads, with repeated heads or in fused parts, over the mesh's axes in any order.
inline Spec random_spec(const Pick& pick, const Shape& shape, const Mesh& mesh) {
  Spec spec = Spec::replicated(shape.size());
  std::vector<Axis> axes = mesh.axes();
  while (!axes.empty()) {
    std::swap(axes.back(), axes[pick(0, std::ssize(axes) - 1)]);
    const std::string axis = axes.back().name;
    axes.pop_back();
    const auto d = static_cast<std::size_t>(pick(0, std::ssize(shape)));
    if (d == shape.size() || shape[d] == 0) continue;
    std::int64_t units = pick(1, shape[d]);
    while (shape[d] % units != 0) ++units;
    const std::vector<Grain> grains{{}, {}, {}, {{{1, units}}}, {{{1, units, 2 * units}}}, {std::vector<Part>(2)}};
    std::vector<Cut>& cuts = spec.dims[d];
    if (cuts.empty() || pick(0, 1) == 0) cuts.push_back({{}, grains[cuts.empty() ? pick(0, 5) : 0]});
    cuts.back().axes.push_back(axis);
  }
  return spec;
}

}  // namespace shardwright::testing
