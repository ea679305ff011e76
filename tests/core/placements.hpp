// DTensor's placements, as the reference data writes them, turned into specs.
#pragma once

#include <shardwright/data.hpp>
#include <shardwright/spec.hpp>

namespace shardwright::testing {

inline Mesh numbered_mesh(const Data& sizes) {
  std::vector<Axis> axes;
  for (const std::int64_t size : sizes.as_ints()) axes.push_back({std::to_string(axes.size()), size});
  return Mesh(axes);
}

inline Spec spec_of_placements(const Data& placements, std::size_t dims) {
  Spec spec = Spec::replicated(dims);
  for (std::size_t axis = 0; axis < placements.as_list().size(); ++axis) {
    const Data& placement = placements.as_list()[axis];
    if (placement.text("type") == "partial") spec.partial.push_back(std::to_string(axis));
    if (!placement.has("dim")) continue;
    const Grain grain{.parts = std::vector<Part>(placement.integer("split_factor", 1))};
    spec.dims[placement["dim"].as_int()].push_back({{std::to_string(axis)}, grain});
  }
  return spec;
}

}  // namespace shardwright::testing
