#include "plan/apply_patterns.hpp"

#include <fmt/format.h>

#include <numeric>
#include <shardwright/error.hpp>

#include "base/checked.hpp"
#include "base/text.hpp"
#include "model/tree.hpp"
#include "sharding/axes.hpp"

namespace shardwright {
namespace {

bool holds_parameters(const Module& module) {
  return std::ranges::any_of(module.children(), [](const Branch::Child& child) {
    return dynamic_cast<const Parameter*>(child.node.get()) != nullptr;
  });
}

/// The grain of a dim, as a rule's `stride` and `unit` change it.
Grain grain_for(const Dim& dim, const Choice& choice, const std::string& tensor) {
  if (choice.stride.empty() && choice.unit == 0) return dim.grain;
  Shape shares = choice.stride;
  Shape own_shares;
  for (const Part& part : dim.grain.parts) own_shares.push_back(part.share);
  if (shares.empty()) shares = own_shares;
  const std::int64_t common =
      std::reduce(shares.begin(), shares.end(), std::int64_t{0}, std::gcd<std::int64_t, std::int64_t>);
  for (std::int64_t& share : shares) share /= common;
  // Repeating the family's own stride must not forget where the heads are.
  if (shares == own_shares && choice.unit == 0) return dim.grain;

  const auto refuse = [&](const std::string& cause) {
    return Error(fmt::format("cannot cut {}", tensor), {.where = choice.where, .cause = cause});
  };
  const std::int64_t total = std::accumulate(shares.begin(), shares.end(), std::int64_t{0}, checked_add);
  if (dim.size % total != 0) {
    throw refuse(fmt::format("its {} rows or columns do not form parts of the stride {}: {} is no multiple of {}",
                             dim.size, bracketed(shares), dim.size, total));
  }
  Grain grain{.parts = {}};
  for (const std::int64_t share : shares) {
    const std::int64_t size = dim.size / total * share;
    if (choice.unit > 0 && size % choice.unit != 0)
      throw refuse(fmt::format("a part of {} does not form whole units of {}", size, choice.unit));
    grain.parts.push_back({share, choice.unit > 0 ? size / choice.unit : 0});
  }
  // Parts with fewer units follow the one with most, as KV heads follow query heads.
  const std::int64_t most = std::ranges::max(grain.parts, {}, &Part::units).units;
  for (Part& part : grain.parts) part.leaders = part.units < most ? most : 0;
  return grain;
}

}  // namespace

ApplyPatterns::ApplyPatterns(const Registry& registry, const Choices& choices, const Mesh& mesh)
    : registry_(registry), choices_(choices), mesh_(mesh), used_(choices.rules.size()) {}

std::vector<const Rule*> ApplyPatterns::idle_rules() const {
  std::vector<const Rule*> idle;
  for (std::size_t r = 0; r < used_.size(); ++r) {
    if (!used_[r]) idle.push_back(&choices_.rules[r]);
  }
  return idle;
}

ApplyPatterns::Decision ApplyPatterns::decide(const std::string& path, const Module& module) {
  Decision decision;
  if (auto handed = handed_down_.extract(path)) decision = std::move(handed.mapped());
  // A choice of only a pattern, axes or a stride keeps the mode that the module would have had.
  const auto choose = [&](Choice choice, Strength strength) {
    const bool offered =
        !module.kind.empty() && registry_.patterns(module.kind).has(choice.pattern, decision.choice.mode);
    if (choice.mode.empty() && offered) choice.mode = decision.choice.mode;
    decision.choice = std::move(choice);
    decision.strength = strength;
  };
  if (const Data& usual = module.attributes["mode"]; !usual.is_null() && decision.strength <= Strength::parent_default)
    choose({.mode = usual.as_text(), .where = usual.origin()}, Strength::parent_default);
  if (choices_.by_kind.contains(module.kind) && decision.strength < Strength::kind)
    choose(choices_.by_kind.at(module.kind), Strength::kind);
  for (std::size_t r = 0; r < used_.size(); ++r) {
    const Rule& rule = choices_.rules[r];
    if (path.empty() || !path_matches(rule.match, path) || (!rule.kind.empty() && rule.kind != module.kind)) continue;
    if (module.kind.empty() && rule.choice.mode != Patterns::replicate) {
      if (!holds_parameters(module) || decision.strength == Strength::rule) continue;
      throw Error(fmt::format("cannot cut {}", path),
                  {.where = rule.choice.where,
                   .cause = "nothing says what kind of layer it is",
                   .works = "add `kind` to the rule: " + join(registry_.names<Layer>())});
    }
    choose(rule.choice, Strength::rule);
    used_[r] = true;
  }
  return decision;
}

NodePtr ApplyPatterns::visit_module(const std::string& path, const std::shared_ptr<Module>& node) {
  const Decision decision = decide(path, *node);
  if (!node->kind.empty()) place(path, *node, decision);
  if (decision.strength >= Strength::kind && decision.choice.mode == Patterns::replicate) {
    walk(path, *node, [&](const std::string& below, const NodePtr& child) {
      if (dynamic_cast<const Module*>(child.get()) == nullptr) return true;
      handed_down_[below] = {{.mode = Patterns::replicate, .where = decision.choice.where}, Strength::parent};
      return false;
    });
  }
  return visit_children(path, node);
}

void ApplyPatterns::place(const std::string& path, Module& module, const Decision& decision) {
  const Choice& choice = decision.choice;
  const Patterns& table = registry_.patterns(module.kind);
  const Placements* placements = nullptr;
  std::string chosen = choice.mode;
  try {
    if (chosen.empty()) chosen = table.default_mode(choice.pattern);
    placements = &table.placements(choice.pattern, chosen);
  } catch (const Error& problem) {
    throw Error(fmt::format("cannot cut {}: {}", path, problem.what()), {.where = choice.where});
  }

  const std::vector<std::string> own =
      chosen == Patterns::replicate ? std::vector<std::string>{} : table.axes(choice.pattern);
  const AxisMap map = axis_map(own, decision);
  for (std::string& axis : mesh_axes(own, map, choice)) axes_.insert(std::move(axis));

  std::string strided;  // The name of the first dim that the mode cuts.
  for (const std::string& role : table.parameters()) {
    const Placement& placement = placements->at(role);
    const NodePtr node = module.by_role(role);
    if (!node) continue;
    const Module::Role& declared = module.roles.at(role);
    const std::string below = join_path(path, declared.path);
    auto* parameter = dynamic_cast<Parameter*>(node.get());
    if (parameter == nullptr) {
      // A layer that cuts nothing itself leaves the job's `axes` to its children.
      Choice handed{.pattern = choice.pattern,
                    .axes = own.empty() ? choice.axes : std::vector<std::string>{},
                    .where = choice.where};
      hand_down(path, module, role, placement, {std::move(handed), decision.strength, map});
      continue;
    }
    Spec spec = Spec::replicated(parameter->dims.size());
    for (const auto& [name, axes] : placement.cuts) {
      const auto d = static_cast<std::size_t>(std::ranges::find(declared.dims, name) - declared.dims.begin());
      if (d >= spec.dims.size()) {
        throw Error(
            fmt::format("mode `{}` of layer `{}` cuts the dim `{}`, which {} lacks", chosen, module.kind, name, below),
            {.works = suggest(name, declared.dims)});
      }
      if (strided.empty()) strided = name;
      const Dim& dim = parameter->dims[d];
      if (std::vector<std::string> over = mesh_axes(axes, map, choice); !over.empty())
        spec.dims[d].push_back({std::move(over), name == strided ? grain_for(dim, choice, below) : dim.grain});
    }
    assign(below, *parameter, std::move(spec), decision);
  }
  if (strided.empty() && (!choice.stride.empty() || choice.unit > 0) && chosen != Patterns::replicate) {
    throw Error(fmt::format("`stride` and `unit` do nothing for {}", path),
                {.where = choice.where,
                 .cause = "it cuts no tensor of its own",
                 .works = "a rule for the module that holds the fused tensor"});
  }
}

void ApplyPatterns::hand_down(const std::string& path, const Module& module, const std::string& role,
                              const Placement& placement, Decision decision) {
  const Module::Role& declared = module.roles.at(role);
  decision.choice.mode = placement.child_mode.empty() ? Patterns::replicate : placement.child_mode;
  decision.strength = decision.strength >= Strength::kind ? Strength::parent : Strength::parent_default;
  std::vector<std::string> dealt_over;
  for (const auto& [dim, axes] : placement.cuts) {
    if (!contains(declared.dims, dim))
      throw Error(fmt::format("layer `{}` cuts `{}`, which is a module", module.kind, role), {.works = "in_mode(...)"});
    dealt_over = mesh_axes(axes, decision.inherited, decision.choice);
  }
  if (declared.copies == 0) handed_down_[join_path(path, declared.path)] = decision;
  for (std::int64_t i = 0; i < declared.copies; ++i) {
    handed_down_[join_path(path, std::to_string(i))] = decision;
    const auto copy = module.find_as<Branch>(std::to_string(i));
    if (!copy) continue;
    for_each_node<Parameter>(*copy, [&](Parameter& parameter) { parameter.member = {i, declared.copies, dealt_over}; });
  }
}

/// A tied tensor is stored once, so it has one cut: its first user's, unless a rule names a later one.
void ApplyPatterns::assign(const std::string& path, Parameter& parameter, Spec spec, const Decision& decision) {
  const auto [owner, is_first] = owners_.try_emplace(&parameter, Owner{path, decision.strength});
  if (!is_first && (decision.strength != Strength::rule || spec == parameter.spec)) return;
  if (!is_first && owner->second.strength == Strength::rule) {
    throw Error(fmt::format("cannot cut {} as {}", path, to_string(spec)),
                {.where = decision.choice.where,
                 .cause = fmt::format("it is tied to {}, which another rule cuts as {}", owner->second.path,
                                      to_string(parameter.spec)),
                 .works = "a rule for only one of the two"});
  }
  owner->second = {path, decision.strength};
  parameter.spec = std::move(spec);
}

/// The job's `axes` replace a pattern's own in order. Standard axes at the end may be left out: each then stays as it
/// is, or cuts nothing if an earlier one has taken its place.
ApplyPatterns::AxisMap ApplyPatterns::axis_map(const std::vector<std::string>& own, const Decision& decision) {
  const Choice& choice = decision.choice;
  if (choice.axes.empty() || own.empty()) return decision.inherited;
  if (own.size() == 1) return {{own.front(), choice.axes}};
  AxisMap map;
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (choice.axes.size() > own.size() || (i >= choice.axes.size() && !contains(standard_axes, own[i]))) {
      throw Error(fmt::format("pattern `{}` takes {} axes, not {}", choice.pattern, own.size(), choice.axes.size()),
                  {.where = choice.where, .works = fmt::format("one for each of {}", join(own))});
    }
    if (i < choice.axes.size()) {
      map[own[i]] = {choice.axes[i]};
    } else if (contains(choice.axes, own[i])) {
      map[own[i]] = {};
    }
  }
  return map;
}

std::vector<std::string> ApplyPatterns::mesh_axes(const std::vector<std::string>& named, const AxisMap& map,
                                                  const Choice& choice) const {
  std::vector<std::string> axes;
  for (const std::string& axis : named) {
    if (const auto mapped = map.find(axis); mapped != map.end()) {
      axes.insert(axes.end(), mapped->second.begin(), mapped->second.end());
    } else {
      axes.push_back(axis);
    }
  }
  for (const std::string& axis : axes) {
    if (axis == "pp" || axis == "fsdp" || cuts_no_weights(axis)) {
      throw Error(fmt::format("a pattern cannot cut over {}", axis), {.where = choice.where,
                                                                      .cause = "that axis has a job of its own",
                                                                      .works = "tp, ep, or an axis with a new name"});
    }
    if (!mesh_.has(axis) && !contains(standard_axes, axis)) {
      throw Error(
          fmt::format("the mesh has no axis `{}`", axis),
          {.where = choice.where, .works = fmt::format("add `{} = 2` under [mesh], or name other `axes`", axis)});
    }
  }
  return axes;
}

}  // namespace shardwright
