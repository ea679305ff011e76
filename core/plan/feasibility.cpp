#include "plan/feasibility.hpp"

#include <fmt/format.h>

#include <optional>
#include <set>
#include <shardwright/checked.hpp>
#include <shardwright/text.hpp>

#include "model/encoded.hpp"
#include "model/facts.hpp"
#include "model/tree.hpp"
#include "plan/draft.hpp"
#include "sharding/deal.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t largest_size_tried = 1024;

struct Fault {
  std::vector<std::string> axes;
  std::string cause;
  /// The count that an even cut must divide.
  std::int64_t dealt = 0;
  /// All that is wrong is that some ranks would hold nothing.
  bool leaves_ranks_idle = false;
  /// The dim, if what it deals out are a quantiser's groups.
  std::optional<std::size_t> grouped_dim{};
};

std::optional<Fault> fault_in(const Cut& cut, const Dim& dim, std::size_t d, const Mesh& mesh) {
  const std::int64_t ways = mesh.size(cut.axes);
  const std::vector<Part>& parts = cut.grain.parts;
  const bool equal_parts =
      std::ranges::all_of(parts, [&](const Part& part) { return part.share == parts.front().share; });
  for (std::size_t p = 0; p < parts.size(); ++p) {
    const Part& part = parts[p];
    const std::int64_t dealt = bundles_of(part);
    // A naming may deal layers over pp, and a stage may go without any.
    if (part.units > 0 && dealt < ways && !contains(cut.axes, "pp")) {
      return Fault{cut.axes,
                   fmt::format("dim {} is dealt out in {} {}, and each must stay whole on one rank", d, dealt,
                               part.bundle > 1 ? "groups" : dim.noun),
                   dealt, true, part.bundle > 1 ? std::optional(d) : std::nullopt};
    }
    // Cut unevenly, parts of different sizes would no longer line up with each other.
    if (const std::int64_t size = equal_parts ? 0 : count(part_ranges(cut.grain, dim.size, p));
        part.units == 0 && size % ways != 0) {
      return Fault{cut.axes,
                   fmt::format("part {} of its stride has {} rows or columns, which do not divide by {}; for an uneven "
                               "cut by whole heads, give the rule a `unit`",
                               p + 1, size, ways),
                   size};
    }
  }
  return std::nullopt;
}

/// `dims` only give the words for the cause.
std::optional<Fault> fault_in(const PlannedTensor& tensor, const Mesh& mesh, const std::vector<Dim>& dims = {}) {
  const Spec& spec = tensor.spec;
  const Shape& shape = tensor.shape;
  const Member& member = tensor.member;
  if (member.count < mesh.size(member.axes))
    return Fault{member.axes, fmt::format("it is one of a stack of {}, and each rank needs at least one", member.count),
                 member.count};
  for (const std::string& axis : member.axes) {
    if (mesh.size(axis) > 1 && contains(cut_axes(spec), axis))
      return Fault{{axis}, "its stack is dealt over that axis, so only one of those ranks has any of it", 1};
  }
  for (std::size_t d = 0; d < spec.dims.size(); ++d) {
    // Only the first cut of a dim can have a grain: later ones are fsdp's.
    if (spec.dims[d].empty()) continue;
    if (auto fault = fault_in(spec.dims[d].front(), dims.empty() ? Dim{shape[d]} : dims[d], d, mesh)) return fault;
  }
  const std::int64_t bits = bits_of(tensor.dtype);
  if (bits % 8 == 0) return std::nullopt;
  std::int64_t row = 1;
  for (std::size_t d = shape.size(); d-- > 0; row *= shape[d]) {
    for (std::int64_t rank = 0; rank < mesh.ranks() && !spec.dims[d].empty(); ++rank) {
      for (const Range& range : ranges_of(spec.dims[d], shape[d], mesh, rank)) {
        if (range.size() == shape[d] ||
            (range.begin * row * bits % 8 == 0 && range.end * row * bits % 8 == 0 && shape[d] * row * bits % 8 == 0))
          continue;
        return Fault{spec.dims[d].back().axes,
                     fmt::format("its {} elements are {} bits wide, and a cut of dim {} would fall inside a byte",
                                 name_of(tensor.dtype), bits, d),
                     shape[d]};
      }
    }
  }
  return std::nullopt;
}

Mesh resized(const Mesh& mesh, const std::string& name, std::int64_t size) {
  std::vector<Axis> axes = mesh.axes();
  std::erase_if(axes, [&](const Axis& axis) { return axis.name == name || axis.name == "pp" || axis.name == "dp"; });
  axes.push_back({name, size});
  return Mesh(std::move(axes));
}

/// Tries every size of the fault's last axis on the whole model.
std::string remedies(const Fault& fault, const Plan& plan, const std::vector<const PlannedTensor*>& kinds) {
  const std::string& axis = fault.axes.back();
  const std::int64_t asked = plan.mesh.size(axis);
  Shape even;
  Shape uneven;
  const std::int64_t most = std::min({fault.dealt, largest_size_tried, Mesh::max_ranks / (plan.mesh.ranks() / asked)});
  for (std::int64_t size = 1; size <= most; ++size) {
    const Mesh mesh = resized(plan.mesh, axis, size);
    if (std::ranges::any_of(kinds, [&](const PlannedTensor* tensor) { return fault_in(*tensor, mesh).has_value(); }))
      continue;
    (fault.dealt % mesh.size(fault.axes) == 0 ? even : uneven).push_back(size);
  }
  if (even.empty() && uneven.empty()) return fmt::format("smaller sizes for {}", join(fault.axes, " and "));
  std::vector<std::string> options;
  std::vector<std::string> sizes;
  for (const std::int64_t size : even) sizes.push_back(std::to_string(size));
  if (!even.empty()) options.push_back(fmt::format("{} = {} (even)", axis, join(sizes)));
  if (!uneven.empty()) options.push_back(fmt::format("{} = {} (uneven)", axis, number_ranges(uneven)));
  std::string text = join(options, ", or ");

  std::int64_t blocks = 0;
  for (const auto& cell : plan.cells) blocks += std::ssize(cell);
  for (auto size = even.rbegin(); size != even.rend(); ++size) {
    if (asked % *size != 0 || std::ssize(plan.cells) * (asked / *size) > blocks) continue;
    return text + fmt::format("\n  to use all {} ranks: {} = {} and pp = {}", plan.mesh.ranks(), axis, *size,
                              plan.mesh.size("pp") * asked / *size);
  }
  return text;
}

/// One thing that a cut deals out over an axis.
struct Dealt {
  /// The ways of the cut's other axes.
  std::int64_t other_ways = 1;
  std::int64_t count = 1;
  /// The units that follow those, and may repeat across ranks.
  std::int64_t followers = 1;

  bool is_even_over(std::int64_t size) const {
    const std::int64_t ways = size * other_ways;
    return count % ways == 0 && (followers % ways == 0 || ways % followers == 0);
  }
  auto operator<=>(const Dealt&) const = default;
};

/// Calls `visit(dealt, dim, part)` for each part of each dim that `axis` cuts.
template <class Visit>
void for_each_dealt(const PlannedTensor& tensor, const std::string& axis, const Mesh& mesh, Visit visit) {
  for (std::size_t d = 0; d < tensor.spec.dims.size(); ++d) {
    if (tensor.spec.dims[d].empty() || !contains(tensor.spec.dims[d].front().axes, axis)) continue;
    const Cut& cut = tensor.spec.dims[d].front();
    for (std::size_t p = 0; p < cut.grain.parts.size(); ++p) {
      const Part& part = cut.grain.parts[p];
      const std::int64_t whole_bundles = dealt_of(part) % part.bundle == 0 ? bundles_of(part) : 1;
      visit(Dealt{mesh.size(cut.axes) / mesh.size(axis),
                  part.units > 0 ? whole_bundles : count(part_ranges(cut.grain, tensor.shape[d], p)),
                  part.leaders > 0 ? part.units : 1},
            d, part);
    }
  }
}

/// With the words for what each deals out.
std::vector<Dim> dims_of(const PlannedTensor& tensor, const Model& model) {
  std::vector<Dim> dims;
  for_each_node<Parameter>(*model.root, [&](const Parameter& parameter) {
    if (!dims.empty()) return;
    if (!parameter.encoded) {
      if (parameter.name == tensor.name && parameter.shape() == tensor.shape) dims = parameter.dims;
    } else if (std::ranges::any_of(parameter.encoded->tensors,
                                   [&](const auto& one) { return one->name == tensor.name; })) {
      for (const std::int64_t size : tensor.shape) dims.push_back({.size = size, .noun = "groups"});
    }
  });
  return dims;
}

/// A layer's weights are cut alike, so a narrow one's groups bind a wide one. Empty if the tensor's own do.
std::string why_so_few_groups(const PlannedTensor& tensor, const Fault& fault, const Model& model, const Plan& plan) {
  if (!fault.grouped_dim) return {};
  const auto parent = [](const std::string& path) { return path.substr(0, path.rfind('.')); };
  const std::string layer = parent(parent(tensor.name)) + ".";
  std::vector<std::string> narrow;
  for_each_node<Parameter>(*model.root, [&](const Parameter& weight) {
    if (!weight.encoded || !weight.name.starts_with(layer)) return;
    const auto planned = std::ranges::find(plan.tensors, weight.encoded->tensors.front()->name, &PlannedTensor::name);
    const auto own = planned == plan.tensors.end() ? std::nullopt : fault_in(*planned, plan.mesh);
    if (!own || !own->grouped_dim || planned->shape != weight.shape()) return;
    const std::size_t d = *own->grouped_dim;
    if (ceil_divide(weight.dims[d].size, weight.encoded->group(d)) == fault.dealt) narrow.push_back(planned->name);
  });
  if (narrow.empty() || contains(narrow, tensor.name)) return {};
  return fmt::format("; it is cut as {} must be, whose quantisation has no more groups", some_of(narrow));
}

}  // namespace

Infeasible::~Infeasible() = default;

std::string origin_of_axis(const Choices& choices, const std::string& axis) {
  return choices.axis_origins.contains(axis) ? choices.axis_origins.at(axis) : "";
}

Shape even_sizes(const Model& model, const Plan& plan, const std::string& axis) {
  const PlanIndex index(plan, true);
  std::set<Dealt> all;
  for (const std::string& block : blocks_of(model)) {
    walk(block, *model.root->find_as<Module>(block), [&](const std::string& path, const NodePtr& node) {
      const auto* parameter = node_as<Parameter>(*node);
      const PlannedTensor* tensor = parameter == nullptr ? nullptr : index.find(path, *parameter);
      if (tensor == nullptr) return true;
      const Member& member = tensor->member;
      if (contains(member.axes, axis)) all.insert({plan.mesh.size(member.axes) / plan.mesh.size(axis), member.count});
      for_each_dealt(*tensor, axis, plan.mesh,
                     [&](Dealt dealt, std::size_t /*dim*/, const Part& /*part*/) { all.insert(dealt); });
      return true;
    });
  }
  Shape sizes;
  for (std::int64_t size = 1; size <= largest_size_tried && !all.empty(); ++size) {
    if (std::ranges::all_of(all, [&](const Dealt& dealt) { return dealt.is_even_over(size); })) sizes.push_back(size);
  }
  return sizes;
}

std::string unevenness(const PlannedTensor& tensor, const std::string& axis, const Mesh& mesh) {
  std::string cause;
  for_each_dealt(tensor, axis, mesh, [&](Dealt dealt, std::size_t dim, const Part& part) {
    if (!cause.empty() || dealt.is_even_over(mesh.size(axis))) return;
    cause = fmt::format("dim {} of {} has {}", dim, tensor.name,
                        part.units > 0 ? plural(part.units, "head") : plural(dealt.count, "element"));
  });
  return cause;
}

void require_feasible(const Model& model, const Plan& plan, const Choices& choices) {
  require_feasible(model, plan, choices, alike_tensors(plan));
}

void require_feasible(const Model& model, const Plan& plan, const Choices& choices, const Alike& alike) {
  // A tower with fewer heads than the language model does not limit the mesh: some ranks hold none of them.
  const FamilyFacts& facts = facts_of(*model.root);
  Alike groups;
  for (const auto& group : alike) {
    const auto is_in_tower = [&](std::size_t t) { return facts.is_in_tower(plan.tensors[t].name); };
    const auto fault =
        std::ranges::all_of(group, is_in_tower) ? fault_in(plan.tensors[group.front()], plan.mesh) : std::nullopt;
    if (!fault || !fault->leaves_ranks_idle) groups.push_back(group);
  }
  std::vector<const PlannedTensor*> kinds;
  kinds.reserve(groups.size());
  for (const auto& group : groups) kinds.push_back(&plan.tensors[group.front()]);

  for (std::size_t g = 0; g < groups.size(); ++g) {
    const PlannedTensor& tensor = *kinds[g];
    if (!fault_in(tensor, plan.mesh)) continue;
    const Fault fault = *fault_in(tensor, plan.mesh, dims_of(tensor, model));
    std::vector<std::string> others;
    for (std::size_t h = g; h < groups.size(); ++h) {
      if (!fault_in(*kinds[h], plan.mesh)) continue;
      for (const std::size_t t : groups[h]) others.push_back(plan.tensors[t].name);
    }
    others.erase(others.begin());
    throw Infeasible(fmt::format("cannot cut {} {} over {} = {}", tensor.name, bracketed(tensor.shape),
                                 join(fault.axes, " × "), plan.mesh.size(fault.axes)),
                     {.where = origin_of_axis(choices, fault.axes.back()),
                      .cause = fault.cause + why_so_few_groups(tensor, fault, model, plan),
                      .works = remedies(fault, plan, kinds) +
                               (others.empty() ? "" : "\n  the same applies to " + some_of(fold_numbered(others)))});
  }
}

}  // namespace shardwright
