#include "plan/dim_rules.hpp"

#include <fmt/format.h>

#include <map>
#include <shardwright/text.hpp>

#include "model/tree.hpp"
#include "plan/choices.hpp"

namespace shardwright {
namespace {

/// For each parameter that a layer or a family declared, what that calls its dims.
using DimNamesOf = std::map<const Parameter*, std::vector<std::string>>;

DimNamesOf declared_dims(const Module& root) {
  DimNamesOf names;
  const auto add = [&](const Module& module) {
    for (const auto& [role, declared] : module.roles) {
      if (const auto parameter = module.find_as<Parameter>(declared.path))
        names.emplace(parameter.get(), declared.dims);
    }
  };
  add(root);
  for_each_node<Module>(root, add);
  return names;
}

/// The tensors at the paths that fit, and those that the modules there hold themselves.
std::vector<const Parameter*> tensors_matching(const std::string& pattern, const Module& root) {
  std::vector<const Parameter*> found;
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    if (!path_matches(pattern, path)) return true;
    if (const auto* parameter = node_as<Parameter>(*node)) found.push_back(parameter);
    if (const auto* branch = node_as<Branch>(*node)) {
      for (const Branch::Child& child : branch->children()) {
        if (const auto* parameter = node_as<Parameter>(*child.node)) found.push_back(parameter);
      }
    }
    return true;
  });
  return found;
}

/// All that a rule may call the dims: their numbers, then their names.
std::vector<std::string> dim_labels(const Parameter& parameter, const DimNamesOf& declared) {
  std::vector<std::string> labels;
  for (std::size_t d = 0; d < parameter.dims.size(); ++d) labels.push_back(std::to_string(d));
  if (const auto names = declared.find(&parameter); names != declared.end() && names->second.size() == labels.size())
    labels.insert(labels.end(), names->second.begin(), names->second.end());
  return labels;
}

}  // namespace

std::set<const Parameter*> apply_dim_rules(const Module& root, const std::vector<Rule>& rules, Draft& draft) {
  std::set<const Parameter*> ruled;
  if (std::ranges::all_of(rules, &std::string::empty, &Rule::dim)) return ruled;
  const DimNamesOf declared = declared_dims(root);
  for (const Rule& rule : rules) {
    if (rule.dim.empty()) continue;
    const std::vector<std::string> axes = rule.choice.axes.empty() ? std::vector<std::string>{"tp"} : rule.choice.axes;
    require_cutting_axes(axes, draft.plan.mesh, rule.choice.where);
    const std::vector<const Parameter*> matched = tensors_matching(rule.match, root);
    if (matched.empty()) refuse_idle_rule(rule, root);
    bool cuts_any = false;
    for (const Parameter* parameter : matched) {
      PlannedTensor& tensor = draft.of(*parameter);
      tensor.spec = Spec::replicated(parameter->dims.size());
      ruled.insert(parameter);
      const std::vector<std::string> labels = dim_labels(*parameter, declared);
      const auto label = std::ranges::find(labels, rule.dim);
      // The bias of a convolution that is cut by its inputs has no such dim.
      if (label == labels.end()) continue;
      const std::size_t d = static_cast<std::size_t>(label - labels.begin()) % parameter->dims.size();
      tensor.spec.dims[d].push_back({axes, grain_for(parameter->dims[d], rule.choice, tensor.name)});
      cuts_any = true;
    }
    if (cuts_any) continue;
    const Parameter& widest = *std::ranges::max(matched, {}, [](const Parameter* one) { return one->dims.size(); });
    std::vector<std::string> labels = dim_labels(widest, declared);
    std::erase(labels, "");
    throw Error(
        fmt::format("cannot cut {} {} along the dim `{}`", draft.of(widest).name, bracketed(widest.shape()), rule.dim),
        {.where = rule.choice.where,
         .cause = "it has no such dim",
         .works = labels.empty() ? "no rule for it" : "as `dim`, one of " + join(labels)});
  }
  return ruled;
}

}  // namespace shardwright
