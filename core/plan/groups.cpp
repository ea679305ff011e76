#include "plan/groups.hpp"

#include <map>
#include <numeric>
#include <tuple>

#include "model/encoded.hpp"
#include "model/tree.hpp"
#include "sharding/axes.hpp"
#include "sharding/deal.hpp"

namespace shardwright {
namespace {

/// One part of a cut dim.
struct Stretch {
  Part& part;
  const Cut& cut;
  const Dim& dim;
  std::int64_t size;

  /// Equal for the parts that a layer deals out together: its queries, keys and values, or its gate, up and down.
  auto identity() const { return std::tuple(part.units > 0 ? dealt_of(part) : -size, dim.noun, cut.axes); }

  /// Fused parts can be told apart in the packed tensors only if each starts on a group's edge.
  bool can_be_cut(std::int64_t group) const {
    return cut.grain.parts.size() == 1 || size / cut.grain.rounds % group == 0;
  }

  /// How many of what it deals out (elements, if it is plain) must stay together.
  std::int64_t needs(std::int64_t group) const {
    if (!can_be_cut(group)) return part.units > 0 ? dealt_of(part) : size;
    if (part.units == 0) return group;
    const std::int64_t units = group / std::gcd(group, size / part.units);
    return units == 1 ? 1 : units * ceil_divide(dealt_of(part), part.units);
  }
};

template <class Visit>
void for_each_stretch(Parameter& parameter, Visit visit) {
  for (std::size_t d = 0; d < parameter.spec.dims.size(); ++d) {
    if (parameter.spec.dims[d].empty() || parameter.dims[d].size == 0) continue;
    Cut& cut = parameter.spec.dims[d].front();
    for (std::size_t p = 0; p < cut.grain.parts.size(); ++p)
      visit(d, Stretch{cut.grain.parts[p], cut, parameter.dims[d],
                       count(part_ranges(cut.grain, parameter.dims[d].size, p))});
  }
}

void cut_alike(const Module& scope) {
  std::map<std::tuple<std::int64_t, std::string, std::vector<std::string>>, std::int64_t> needed;
  for_each_node<Parameter>(scope, [&](Parameter& parameter) {
    if (!parameter.encoded) return;
    for_each_stretch(parameter, [&](std::size_t d, const Stretch& stretch) {
      std::int64_t& together = needed.try_emplace(stretch.identity(), 1).first->second;
      together = std::lcm(together, stretch.needs(parameter.encoded->group(d)));
    });
  });
  if (needed.empty()) return;
  for_each_node<Parameter>(scope, [&](Parameter& parameter) {
    for_each_stretch(parameter, [&](std::size_t /*d*/, const Stretch& stretch) {
      const auto found = needed.find(stretch.identity());
      if (found == needed.end() || found->second == 1) return;
      const std::int64_t width = stretch.part.units > 0 ? 1 : std::gcd(stretch.size, found->second);
      if (stretch.part.units == 0) stretch.part.units = stretch.size / width;
      stretch.part.bundle = std::lcm(stretch.part.bundle, found->second / width);
    });
  });
}

/// Specs name no sizes, so a cut whose units hold whole groups serves the packed dim as it is.
std::vector<Cut> packed_cuts(const Parameter& weight, const Along& along) {
  std::vector<Cut> cuts = weight.spec.dims[along.dim];
  if (cuts.empty() || along.elements == along.stored) return cuts;
  const Dim& dim = weight.dims[along.dim];
  Cut& cut = cuts.front();
  for (std::size_t p = 0; p < cut.grain.parts.size(); ++p) {
    Part& part = cut.grain.parts[p];
    const Stretch stretch{part, cut, dim, count(part_ranges(cut.grain, dim.size, p))};
    if (part.units == 0 || !stretch.can_be_cut(along.elements)) return {{cut.axes, {{{.units = 1}}}}};
    const std::int64_t width = stretch.size / part.units;
    if (width % along.elements == 0) continue;
    const std::int64_t units_in_bundle = part.bundle / ceil_divide(dealt_of(part), part.units);
    part = {part.share, ceil_divide(stretch.size, along.elements), 0, units_in_bundle * width / along.elements};
  }
  return cuts;
}

}  // namespace

void cut_on_groups(const Module& root) {
  walk("", root, [](const std::string& /*path*/, const NodePtr& node) {
    const auto* module = dynamic_cast<const Module*>(node.get());
    if (module == nullptr || (!module->is_block && module->kind.empty())) return true;
    cut_alike(*module);
    return false;
  });
}

void cut_packed(const Parameter& weight) {
  const Encoded& encoded = *weight.encoded;
  for (std::size_t t = 0; t < encoded.tensors.size(); ++t) {
    Parameter& packed = *encoded.tensors[t];
    packed.member = weight.member;
    packed.spec = Spec::replicated(packed.dims.size());
    for (std::size_t d = 0; d < packed.dims.size() && !weight.spec.dims.empty(); ++d) {
      const Along along = encoded.along(t, d);
      if (along.dim == Along::nothing) continue;
      packed.spec.dims[d] = packed_cuts(weight, along);
      packed.dims[d].noun = "groups";
    }
  }
}

Spec spec_from_packed(const Parameter& weight) {
  const Encoded& encoded = *weight.encoded;
  Spec spec = Spec::replicated(weight.dims.size());
  Shape finest(weight.dims.size(), INT64_MAX);
  for (std::size_t t = 0; t < encoded.tensors.size(); ++t) {
    const Spec packed = without_axes(encoded.tensors[t]->spec, [](const std::string& axis) { return axis == "fsdp"; });
    for (std::size_t d = 0; d < packed.dims.size(); ++d) {
      const Along along = encoded.along(t, d);
      const std::int64_t coarseness = along.elements == along.stored ? 1 : along.elements;
      if (along.dim == Along::nothing || coarseness >= finest[along.dim]) continue;
      finest[along.dim] = coarseness;
      spec.dims[along.dim] = packed.dims[d];
    }
  }
  return spec;
}

}  // namespace shardwright
