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
void for_each_stretch(const Parameter& parameter, Spec& spec, Visit visit) {
  for (std::size_t d = 0; d < spec.dims.size(); ++d) {
    if (spec.dims[d].empty() || parameter.dims[d].size == 0) continue;
    Cut& cut = spec.dims[d].front();
    for (std::size_t p = 0; p < cut.grain.parts.size(); ++p)
      visit(d, Stretch{cut.grain.parts[p], cut, parameter.dims[d],
                       count(part_ranges(cut.grain, parameter.dims[d].size, p))});
  }
}

void cut_alike(const Module& scope, Draft& draft) {
  std::map<std::tuple<std::int64_t, std::string, std::vector<std::string>>, std::int64_t> needed;
  for_each_node<Parameter>(scope, [&](const Parameter& parameter) {
    if (!parameter.encoded) return;
    for_each_stretch(parameter, draft.of(parameter).spec, [&](std::size_t d, const Stretch& stretch) {
      std::int64_t& together = needed.try_emplace(stretch.identity(), 1).first->second;
      together = std::lcm(together, stretch.needs(parameter.encoded->group(d)));
    });
  });
  if (needed.empty()) return;
  for_each_node<Parameter>(scope, [&](const Parameter& parameter) {
    for_each_stretch(parameter, draft.of(parameter).spec, [&](std::size_t /*d*/, const Stretch& stretch) {
      const auto found = needed.find(stretch.identity());
      if (found == needed.end() || found->second == 1) return;
      const std::int64_t width = stretch.part.units > 0 ? 1 : std::gcd(stretch.size, found->second);
      if (stretch.part.units == 0) stretch.part.units = stretch.size / width;
      stretch.part.bundle = std::lcm(stretch.part.bundle, found->second / width);
    });
  });
}

/// Specs name no sizes, so a cut whose units hold whole groups serves the packed dim as it is.
std::vector<Cut> packed_cuts(const Parameter& weight, const Spec& spec, const PackedDim& along) {
  std::vector<Cut> cuts = spec.dims[along.dim];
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
    // 70 fields of 3 bits take 7 words, which are not three threes.
    if (along.stored > 1 && stretch.size % along.elements != 0) {
      part.units = ceil_divide(stretch.size * along.stored, along.elements);
      part.bundle *= along.stored;
    }
  }
  return cuts;
}

bool holds_cut_quantised(const Module& module, Draft& draft) {
  return std::ranges::any_of(module.children(), [&](const Branch::Child& child) {
    const auto* weight = node_as<Parameter>(*child.node);
    return weight != nullptr && weight->encoded && !cut_axes(draft.of(*weight).spec).empty();
  });
}

}  // namespace

void cut_on_groups(const Module& root, Draft& draft) {
  walk("", root, [&](const std::string& /*path*/, const NodePtr& node) {
    const auto* module = node_as<Module>(*node);
    if (module == nullptr || (!module->is_block && module->kind.empty() && !holds_cut_quantised(*module, draft)))
      return true;
    cut_alike(*module, draft);
    return false;
  });
}

void cut_packed(const Parameter& weight, Draft& draft) {
  const Encoded& encoded = *weight.encoded;
  const PlannedTensor& whole = draft.of(weight);
  for (std::size_t t = 0; t < encoded.tensors.size(); ++t) {
    PlannedTensor& packed = draft.of(*encoded.tensors[t]);
    packed.member = whole.member;
    packed.spec = Spec::replicated(packed.shape.size());
    for (std::size_t d = 0; d < packed.shape.size() && !whole.spec.dims.empty(); ++d) {
      if (const PackedDim along = encoded.along(t, d); along.dim != PackedDim::nothing)
        packed.spec.dims[d] = packed_cuts(weight, whole.spec, along);
    }
  }
}

void cut_as_packed(const Parameter& weight, Draft& draft) {
  const Encoded& encoded = *weight.encoded;
  Spec spec = Spec::replicated(weight.dims.size());
  Shape finest(weight.dims.size(), INT64_MAX);
  for (std::size_t t = 0; t < encoded.tensors.size(); ++t) {
    const Spec packed =
        without_axes(draft.of(*encoded.tensors[t]).spec, [](const std::string& axis) { return axis == "fsdp"; });
    for (std::size_t d = 0; d < packed.dims.size(); ++d) {
      const PackedDim along = encoded.along(t, d);
      const std::int64_t coarseness = along.elements == along.stored ? 1 : along.elements;
      if (along.dim == PackedDim::nothing || coarseness >= finest[along.dim]) continue;
      finest[along.dim] = coarseness;
      spec.dims[along.dim] = packed.dims[d];
    }
  }
  draft.of(weight).spec = std::move(spec);
  draft.of(weight).member = draft.of(*encoded.tensors.front()).member;
}

}  // namespace shardwright
