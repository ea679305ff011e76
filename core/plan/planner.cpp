#include "plan/planner.hpp"

#include <fmt/format.h>

#include <numeric>
#include <shardwright/error.hpp>
#include <unordered_map>

#include "base/tables.hpp"
#include "base/text.hpp"
#include "model/encoded.hpp"
#include "model/tree.hpp"
#include "plan/apply_patterns.hpp"
#include "plan/feasibility.hpp"
#include "plan/groups.hpp"
#include "plan/load.hpp"
#include "plan/stages.hpp"
#include "registry/blame.hpp"
#include "sharding/axes.hpp"
#include "sharding/spec_data.hpp"

namespace shardwright {
namespace {

/// Lists each tensor once, with every stage on which a module uses it.
class Collector {
 public:
  Collector(PlannedModel& planned, const Model& model) : planned_(planned), model_(model) {
    std::size_t tensors = 0;
    for_each_node<Parameter>(*model.root,
                             [&](const Parameter& one) { tensors += one.encoded ? one.encoded->tensors.size() : 1; });
    planned.plan.tensors.reserve(tensors);
    numbers_.reserve(tensors);
  }

  void visit(std::string& path, const Branch& branch, std::int64_t cell) {
    for (const auto& [name, node] : branch.children()) {
      const std::size_t length = path.size();
      path.append(length == 0 ? "" : ".").append(name);
      if (node_as<Parameter>(*node) != nullptr) {
        add(path, std::static_pointer_cast<Parameter>(node), cell);
      } else if (const auto* below = node_as<Branch>(*node)) {
        const auto* module = node_as<Module>(*node);
        visit(path, *below, module != nullptr ? module->cell : cell);
      }
      path.resize(length);
    }
  }

 private:
  void add(const std::string& path, const std::shared_ptr<Parameter>& parameter, std::int64_t cell) {
    if (parameter->name.empty()) parameter->name = path;
    parameter->spec.dims.resize(parameter->dims.size());
    if (model_.borrowed.contains(parameter->name)) return;
    if (path != parameter->name && !model_.added.contains(parameter->name)) planned_.plan.ties[path] = parameter->name;
    if (!parameter->encoded) return list(parameter, cell);
    if (parameter->source && parameter->source != parameter->encoded) {
      throw Error(fmt::format("a mutator changed {}, which is quantised", parameter->name),
                  {.works = "--dequantise, or a `match` that leaves it out"});
    }
    cut_packed(*parameter);
    for (const auto& packed : parameter->encoded->tensors) list(packed, cell);
  }

  void list(const std::shared_ptr<Parameter>& parameter, std::int64_t cell) {
    Plan& plan = planned_.plan;
    const auto [number, is_new] = numbers_.emplace(parameter->name, plan.tensors.size());
    if (is_new) {
      plan.tensors.push_back({parameter->name, parameter->dtype, parameter->shape(), {}, {}, parameter->member});
      planned_.parameters.push_back(parameter);
    } else if (planned_.parameters[number->second] != parameter) {
      throw Error(fmt::format("two different tensors have the name {}", parameter->name));
    }
    Shape& stages = plan.tensors[number->second].stages;
    const std::int64_t pp = plan.mesh.size("pp");
    if (cell == Module::every_cell) {
      stages.resize(static_cast<std::size_t>(pp));
      std::iota(stages.begin(), stages.end(), 0);
    } else if (!contains(stages, cell % pp)) {
      stages.insert(std::ranges::upper_bound(stages, cell % pp), cell % pp);
    }
  }

  PlannedModel& planned_;
  const Model& model_;
  std::unordered_map<std::string_view, std::size_t> numbers_;
};

PlannedModel collect(const Model& model, Mesh mesh, std::vector<std::vector<std::string>> cells) {
  PlannedModel planned;
  planned.root = model.root;
  planned.plan.mesh = std::move(mesh);

  planned.plan.family = model.family;
  planned.plan.cells = std::move(cells);
  assign_cells(*model.root, planned.plan.cells);
  std::string path;
  Collector(planned, model).visit(path, *model.root, Module::every_cell);
  return planned;
}

std::map<std::string_view, const PlannedTensor*> tensors_by_name(const Plan* plan) {
  std::map<std::string_view, const PlannedTensor*> tensors;
  if (plan == nullptr) return tensors;
  for (const PlannedTensor& tensor : plan->tensors) tensors[tensor.name] = &tensor;
  return tensors;
}

/// An earlier plan's cut, without fsdp and without axes of the user's own that the mesh no longer has.
void carry_over(const PlannedTensor& earlier, const Mesh& mesh, Parameter& parameter) {
  const auto is_gone = [&](const std::string& axis) {
    return axis == "fsdp" || (!mesh.has(axis) && !contains(standard_axes, axis));
  };
  parameter.spec = without_axes(earlier.spec, is_gone);
  parameter.member = earlier.member;
  std::erase_if(parameter.member.axes, is_gone);
}

/// The dims of an addend's parameters are cut as those of the same names in the module that it adds to.
void cut_addends(const Module& module) {
  for (const std::string& addend : module.addends) {
    const auto child = std::dynamic_pointer_cast<Module>(module.by_role(addend));
    if (!child) continue;
    for (const auto& [role, declared] : child->roles) {
      const auto parameter = child->find_as<Parameter>(declared.path);
      if (!parameter) continue;
      parameter->spec = Spec::replicated(parameter->dims.size());
      for (const auto& [own_role, own] : module.roles) {
        const auto leader = module.find_as<Parameter>(own.path);
        for (std::size_t d = 0; leader && d < leader->spec.dims.size(); ++d) {
          const auto same = std::ranges::find(declared.dims, own.dims.at(d));
          if (same != declared.dims.end()) parameter->spec.dims.at(same - declared.dims.begin()) = leader->spec.dims[d];
        }
      }
    }
  }
}

std::set<std::string> apply_patterns(const Model& model, const Registry& registry, const Choices& choices,
                                     const Mesh& mesh) {
  ApplyPatterns patterns(registry, choices, mesh);
  patterns.apply("", model.root);
  for (const Rule* rule : patterns.idle_rules()) refuse_idle_rule(*rule, *model.root);
  cut_on_groups(*model.root);
  for_each_node<Module>(*model.root, cut_addends);
  return patterns.axes();
}

/// An axis that cuts nothing only multiplies the files, which is hardly ever what was meant.
void check_idle_axes(PlannedModel& planned, const Data& sizes, std::set<std::string> used, bool has_choices) {
  for (const auto& group : planned.alike) {
    const PlannedTensor& tensor = planned.plan.tensors[group.front()];
    for (std::string& axis : cut_axes(tensor.spec)) used.insert(std::move(axis));
    used.insert(tensor.member.axes.begin(), tensor.member.axes.end());
  }
  for (const auto& [name, size] : planned.plan.mesh.axes()) {
    if (used.contains(name) || name == "pp" || cuts_no_weights(name)) continue;
    if (!contains(standard_axes, name)) {
      std::vector<std::string> known(standard_axes.begin(), standard_axes.end());
      known.emplace_back("vpp");
      throw Error(fmt::format("unknown key `{}`: no pattern or rule cuts over such a mesh axis", name),
                  {.where = sizes[name].origin(), .works = suggest(name, known)});
    }
    if (size == 1) continue;
    if (planned.plan.family.empty() && !has_choices) {
      throw Error(fmt::format("nothing says how to cut this model over {}", name),
                  {.where = sizes[name].origin(),
                   .cause = "it is of no known family, and the job has no [[rule]]",
                   .works = "--family NAME if its tensors are named like one of those that `plugins` lists, or a job "
                            "file with rules"});
    }
    planned.notes.push_back(fmt::format("nothing is cut over {} = {}, so every tensor repeats along it", name, size));
  }
}

void note_unevenness(PlannedModel& planned) {
  const Plan& plan = planned.plan;
  std::vector<std::string> names;
  for (const auto& group : planned.alike) {
    const PlannedTensor& first = plan.tensors[group.front()];
    const auto [least, most] = shard_sizes(first, plan.mesh);
    if (least == most && first.member.count % plan.mesh.size(first.member.axes) == 0) continue;
    for (const std::size_t t : group) names.push_back(plan.tensors[t].name);
  }
  names = fold_numbered(names);
  std::vector<std::size_t> blocks(plan.mesh.size("pp"));
  for (std::size_t k = 0; k < plan.cells.size(); ++k) blocks[k % blocks.size()] += plan.cells[k].size();
  if (const auto [fewest, most] = std::ranges::minmax(blocks); fewest != most) {
    names.insert(names.begin(), fmt::format("the stages ({} to {} blocks)", fewest, most));
  }
  if (names.empty()) return;
  planned.notes.push_back(
      fmt::format("the cut is uneven for {}; imbalance: the fullest rank holds {:.1f}% more than the mean",
                  some_of(names, 2), 100 * imbalance(bytes_per_rank(plan, planned.alike))));
}

}  // namespace

void PlannedModel::take_cuts() {
  for (std::size_t t = 0; t < parameters.size(); ++t) {
    plan.tensors[t].spec = parameters[t]->spec;
    plan.tensors[t].member = parameters[t]->member;
  }
  alike = alike_tensors(plan);
}

Mesh mesh_in(const Data& sizes) { return mesh_from(without(sizes, {"vpp"})); }

void run_mutators(Model& model, const Registry& registry, const Data& settings) {
  Data::List entries = settings["mutator"].as_list();
  if (const Data& dtype = settings["output"]["dtype"]; !dtype.is_null())
    entries.push_back({{"name", "cast"}, {"dtype", dtype}});
  for (const Data& entry : entries) {
    const Data& name = entry.at("name");
    const Data options = without(entry, {"name"});
    registry.get<MutatorFactory>(name.as_text(), name.origin());
    const NodePtr root = call_plugin<MutatorFactory>(
        registry, name.as_text(), [&](const auto& factory) { return factory.create(options)->apply("", model.root); });
    model.root = std::dynamic_pointer_cast<Module>(root);
    if (!model.root)
      throw Error(fmt::format("the mutator `{}` replaced the model with something that is no module", name.as_text()));
  }
}

PlannedModel make_plan(const Model& model, const Registry& registry, const Data& settings, const Choices& choices,
                       const Plan* stored) {
  const Data& sizes = settings["mesh"];
  const Mesh mesh = mesh_in(sizes);
  std::set<std::string> used_axes = apply_patterns(model, registry, choices, mesh);
  PlannedModel planned = collect(
      model, mesh, deal_blocks(blocks_of(*model.root), mesh.size("pp"), sizes.integer("vpp", 1), settings["pipeline"]));
  const auto earlier = tensors_by_name(choices.rules.empty() ? stored : nullptr);
  std::vector<std::string> left_whole;
  for (const auto& shared : planned.parameters) {
    Parameter& parameter = *shared;
    bool is_known = !model.undescribed.contains(parameter.name);
    if (const auto old = earlier.find(parameter.name);
        !is_known && old != earlier.end() && old->second->spec.dims.size() == parameter.dims.size()) {
      carry_over(*old->second, mesh, parameter);
      is_known = !cut_axes(parameter.spec).empty() || !parameter.member.axes.empty();
    }
    if (!is_known) left_whole.push_back(parameter.name);
    if (mesh.size("fsdp") > 1 && !parameter.dims.empty() && (is_known || model.family.empty()))
      parameter.spec.dims.front().push_back({{"fsdp"}});
  }
  planned.take_cuts();
  check_idle_axes(planned, sizes, std::move(used_axes), !choices.rules.empty() || model.undescribed.empty());
  require_feasible(planned, sizes);
  if (!left_whole.empty() && (!model.family.empty() || mesh.stored().ranks() > mesh.size("fsdp"))) {
    planned.notes.push_back(fmt::format(
        "{} {}, so kept and replicated: {}",
        model.family.empty() ? "no rule describes" : fmt::format("the family `{}` does not know", model.family),
        plural(std::ssize(left_whole), "tensor"), some_of(fold_numbered(left_whole), 6)));
  }
  note_unevenness(planned);
  return planned;
}

PlannedModel adopt_plan(const Model& model, const Registry& registry, const Plan& stored, const Data& sizes) {
  std::vector<Axis> axes = stored.mesh.axes();
  for (const auto& [name, size] : sizes.as_table()) axes.push_back({name, size.as_count()});
  const Mesh mesh(std::move(axes));
  // The stored plan says nothing of a base model, and a base must fit its adapter.
  if (!model.borrowed.empty()) apply_patterns(model, registry, {}, mesh);
  PlannedModel planned = collect(model, mesh, stored.cells);
  const auto earlier = tensors_by_name(&stored);
  for (const auto& shared : planned.parameters) {
    Parameter& parameter = *shared;
    if (const auto old = earlier.find(parameter.name); old != earlier.end()) {
      parameter.spec = old->second->spec;
      parameter.member = old->second->member;
    }
  }
  planned.take_cuts();
  for_each_node<Parameter>(*model.root, [&](Parameter& weight) {
    if (!weight.encoded || model.borrowed.contains(weight.name)) return;
    weight.spec = spec_from_packed(weight);
    weight.member = weight.encoded->tensors.front()->member;
  });
  if (model.borrowed.empty()) for_each_node<Module>(*model.root, cut_addends);
  return planned;
}

}  // namespace shardwright
