#include "plan/apply_patterns.hpp"

#include <fmt/format.h>

#include <map>
#include <shardwright/text.hpp>
#include <unordered_map>

#include "model/tree.hpp"
#include "plan/choices.hpp"
#include "sharding/axes.hpp"

namespace shardwright {
namespace {

bool holds_parameters(const Module& module) {
  return std::ranges::any_of(module.children(),
                             [](const Branch::Child& child) { return node_as<Parameter>(*child.node) != nullptr; });
}

class ApplyPatterns {
 public:
  ApplyPatterns(const Registry& registry, const Choices& choices, const Modes& modes, Draft& draft)
      : registry_(registry), choices_(choices), modes_(modes), draft_(draft), used_(choices.rules.size()) {}

  std::set<std::string> run(const Module& root) &&;

 private:
  /// What a module's mode comes from. The strongest that applies wins.
  enum class Strength : std::uint8_t { nothing, strategy, kind, parent, rule };
  /// The mesh axes that stand for those that a pattern names.
  using AxisMap = std::map<std::string, std::vector<std::string>>;
  struct Decision {
    Choice choice{};
    Strength strength = Strength::nothing;
    /// The parent's, which holds unless the choice has axes of its own.
    AxisMap inherited{};
  };
  struct Owner {
    std::string path;
    Strength strength;
  };

  void visit(const std::string& path, const Module& module);
  Decision decide(const std::string& path, const Module& module);
  void place(const std::string& path, const Module& module, const Decision& decision);
  void assign(const std::string& path, const Parameter& parameter, Spec spec, const Decision& decision);
  void hand_down(const Module& module, const std::string& role, const Placement& placement, Decision decision);
  static AxisMap axis_map(const std::vector<std::string>& own, const Decision& decision);
  std::vector<std::string> mesh_axes(const std::vector<std::string>& named, const AxisMap& map,
                                     const Choice& choice) const;

  const Registry& registry_;
  const Choices& choices_;
  const Modes& modes_;
  Draft& draft_;
  std::vector<bool> used_;
  std::set<std::string> axes_;
  /// What parents have decided for modules not visited yet.
  std::unordered_map<const Node*, Decision> handed_down_;
  /// Of tied parameters.
  std::map<const Parameter*, Owner> owners_;
};

std::set<std::string> ApplyPatterns::run(const Module& root) && {
  visit("", root);
  std::set<const Node*> shared;
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    const auto* module = node_as<Module>(*node);
    if (module == nullptr) return true;
    // A module in two places is cut for the first.
    if (node.use_count() > 1 && !shared.insert(module).second) return false;
    visit(path, *module);
    return true;
  });
  for (std::size_t r = 0; r < used_.size(); ++r) {
    if (!used_[r] && choices_.rules[r].dim.empty()) refuse_idle_rule(choices_.rules[r], root);
  }
  return std::move(axes_);
}

ApplyPatterns::Decision ApplyPatterns::decide(const std::string& path, const Module& module) {
  Decision decision;
  if (auto handed = handed_down_.extract(&module)) decision = std::move(handed.mapped());
  // A choice of only a pattern, axes or a stride keeps the mode that the module would have had.
  const auto choose = [&](Choice choice, Strength strength) {
    const bool offered =
        !module.kind.empty() && registry_.patterns(module.kind).has(choice.pattern, decision.choice.mode);
    if (choice.mode.empty() && offered) choice.mode = decision.choice.mode;
    decision.choice = std::move(choice);
    decision.strength = strength;
  };
  if (const auto own = modes_.find(path); own != modes_.end() && decision.strength <= Strength::strategy)
    choose(own->second, Strength::strategy);
  if (choices_.patterns.contains(module.kind) && decision.strength < Strength::kind)
    choose(choices_.patterns.at(module.kind), Strength::kind);
  for (std::size_t r = 0; r < used_.size(); ++r) {
    const Rule& rule = choices_.rules[r];
    if (!rule.dim.empty()) continue;
    if (path.empty() || !path_matches(rule.match, path) || (!rule.kind.empty() && rule.kind != module.kind)) continue;
    if (module.kind.empty() && rule.choice.mode != Patterns::replicate) {
      if (!holds_parameters(module) || decision.strength == Strength::rule) continue;
      throw Error(fmt::format("cannot cut {}", path),
                  {.where = rule.choice.where,
                   .cause = "nothing says what kind of layer it is",
                   .works = fmt::format("add `kind` to the rule: {}; or name a `dim` in place of the mode",
                                        join(registry_.names<Layer>()))});
    }
    choose(rule.choice, Strength::rule);
    used_[r] = true;
  }
  if (decision.strength == Strength::nothing) decision.choice.mode = Patterns::replicate;
  return decision;
}

void ApplyPatterns::visit(const std::string& path, const Module& module) {
  const Decision decision = decide(path, module);
  if (!module.kind.empty()) place(path, module, decision);
  if (decision.strength < Strength::kind || decision.choice.mode != Patterns::replicate) return;
  walk(path, module, [&](const std::string& /*below*/, const NodePtr& child) {
    if (node_as<Module>(*child) == nullptr) return true;
    handed_down_[child.get()] = {{.mode = Patterns::replicate, .where = decision.choice.where}, Strength::parent};
    return false;
  });
}

void ApplyPatterns::place(const std::string& path, const Module& module, const Decision& decision) {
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

  // A layer that cuts nothing itself leaves the job's `axes` to its children.
  const Decision handed{{.pattern = choice.pattern,
                         .axes = own.empty() ? choice.axes : std::vector<std::string>{},
                         .where = choice.where},
                        decision.strength,
                        map};
  for (const auto& [role, declared] : module.roles) {
    if (declared.like.empty()) continue;
    const std::string& mode = placements->at(declared.like).child_mode;
    const auto child = module.find_as<Module>(declared.path);
    // A norm has no modes for a grid, say. Whole, it is right under any.
    const bool offered = child && !child->kind.empty() && registry_.patterns(child->kind).has(choice.pattern, mode);
    hand_down(module, role, offered ? in_mode(mode) : replicated(), handed);
  }

  std::string strided;  // The name of the first dim that the mode cuts.
  for (const std::string& role : table.parameters()) {
    const Placement& placement = placements->at(role);
    const NodePtr node = module.by_role(role);
    if (!node) continue;
    const Module::Role& declared = module.roles.at(role);
    const std::string below = join_path(path, declared.path);
    const auto* parameter = node_as<Parameter>(*node);
    if (parameter == nullptr) {
      hand_down(module, role, placement, handed);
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

void ApplyPatterns::hand_down(const Module& module, const std::string& role, const Placement& placement,
                              Decision decision) {
  const Module::Role& declared = module.roles.at(role);
  decision.choice.mode = placement.child_mode.empty() ? Patterns::replicate : placement.child_mode;
  decision.strength = decision.strength >= Strength::kind ? Strength::parent : Strength::strategy;
  std::vector<std::string> dealt_over;
  for (const auto& [dim, axes] : placement.cuts) {
    if (!contains(declared.dims, dim))
      throw Error(fmt::format("layer `{}` cuts `{}`, which is a module", module.kind, role), {.works = "in_mode(...)"});
    dealt_over = mesh_axes(axes, decision.inherited, decision.choice);
  }
  if (declared.copies == 0) handed_down_[module.find(declared.path).get()] = decision;
  for (std::int64_t i = 0; i < declared.copies; ++i) {
    const auto copy = module.find_as<Branch>(std::to_string(i));
    if (!copy) continue;
    handed_down_[copy.get()] = decision;
    for_each_node<Parameter>(*copy, [&](const Parameter& parameter) {
      draft_.of(parameter).member = {i, declared.copies, dealt_over};
    });
  }
}

/// A tied tensor is stored once, so it has one cut: its first user's, unless a rule names a later one.
void ApplyPatterns::assign(const std::string& path, const Parameter& parameter, Spec spec, const Decision& decision) {
  Spec& planned = draft_.of(parameter).spec;
  if (!draft_.is_tied(parameter)) {
    planned = std::move(spec);
    return;
  }
  const auto [owner, is_first] = owners_.try_emplace(&parameter, Owner{path, decision.strength});
  if (!is_first && (decision.strength != Strength::rule || spec == planned)) return;
  if (!is_first && owner->second.strength == Strength::rule) {
    throw Error(fmt::format("cannot cut {} as {}", path, to_string(spec)),
                {.where = decision.choice.where,
                 .cause = fmt::format("it is tied to {}, which another rule cuts as {}", owner->second.path,
                                      to_string(planned)),
                 .works = "a rule for only one of the two"});
  }
  owner->second = {path, decision.strength};
  planned = std::move(spec);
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
  require_cutting_axes(axes, draft_.plan.mesh, choice.where);
  return axes;
}

}  // namespace

std::set<std::string> apply_patterns(const Registry& registry, const Module& root, const Choices& choices,
                                     const Modes& modes, Draft& draft) {
  return ApplyPatterns(registry, choices, modes, draft).run(root);
}

}  // namespace shardwright
