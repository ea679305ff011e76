#include "plan/planner.hpp"

#include <fmt/format.h>

#include <shardwright/strategy.hpp>
#include <shardwright/text.hpp>
#include <span>
#include <unordered_map>
#include <utility>

#include "model/encoded.hpp"
#include "model/tree.hpp"
#include "plan/apply_patterns.hpp"
#include "plan/choices.hpp"
#include "plan/dim_rules.hpp"
#include "plan/draft.hpp"
#include "plan/feasibility.hpp"
#include "plan/groups.hpp"
#include "plan/load.hpp"
#include "registry/blame.hpp"
#include "sharding/axes.hpp"

namespace shardwright {
namespace {

std::unordered_map<std::string_view, const PlannedTensor*> tensors_by_name(const std::vector<PlannedTensor>& tensors) {
  std::unordered_map<std::string_view, const PlannedTensor*> by_name(tensors.size());
  for (const PlannedTensor& tensor : tensors) by_name[tensor.name] = &tensor;
  return by_name;
}

/// The dims of an addend's parameters are cut as those of the same names in the module that it adds to.
void cut_addends(const Module& module, Draft& draft) {
  for (const std::string& addend : module.addends) {
    const auto child = std::dynamic_pointer_cast<Module>(module.by_role(addend));
    if (!child) continue;
    for (const auto& [role, declared] : child->roles) {
      const auto parameter = child->find_as<Parameter>(declared.path);
      if (!parameter) continue;
      Spec& spec = draft.of(*parameter).spec = Spec::replicated(parameter->dims.size());
      for (const auto& [own_role, own] : module.roles) {
        const auto leader = module.find_as<Parameter>(own.path);
        for (std::size_t d = 0; leader && d < draft.of(*leader).spec.dims.size(); ++d) {
          const auto same = std::ranges::find(declared.dims, own.dims.at(d));
          if (same != declared.dims.end()) spec.dims.at(same - declared.dims.begin()) = draft.of(*leader).spec.dims[d];
        }
      }
    }
  }
}

void leave_the_rest_whole(Plan& plan) {
  for (auto* tensors : {&plan.tensors, &plan.unstored}) {
    for (PlannedTensor& tensor : *tensors) tensor.spec.dims.resize(tensor.shape.size());
  }
}

/// What cutting has found besides the specs.
struct Cuts {
  /// The mesh axes that the chosen patterns use.
  std::set<std::string> axes;
  /// The tensors that rules cut by a dim.
  std::set<const Parameter*> ruled;
  /// The tensors that nothing says how to cut.
  std::vector<std::string> left_whole{};
};

/// The cuts that layers and rules make.
Cuts cut_described(const Registry& registry, const Module& root, const Choices& choices, const Modes& modes,
                   Draft& draft) {
  Cuts cuts{apply_patterns(registry, root, choices, modes, draft), apply_dim_rules(root, choices.rules, draft)};
  cut_on_groups(root, draft);
  for_each_node<Module>(root, [&](const Module& module) { cut_addends(module, draft); });
  leave_the_rest_whole(draft.plan);
  for (const Parameter* weight : draft.quantised) {
    cut_packed(*weight, draft);
    if (!cuts.ruled.contains(weight)) continue;
    for (const auto& packed : weight->encoded->tensors) cuts.ruled.insert(packed.get());
  }
  return cuts;
}

/// Adds the given cuts, and fsdp's.
void cut_storage(const Model& model, const Choices& choices, Draft& draft, Cuts& cuts) {
  const auto given = tensors_by_name(choices.given);
  const bool has_fsdp = draft.plan.mesh.size("fsdp") > 1;
  for (std::size_t t = 0; t < draft.plan.tensors.size(); ++t) {
    PlannedTensor& tensor = draft.plan.tensors[t];
    bool is_known = !model.undescribed.contains(tensor.name) || cuts.ruled.contains(draft.parameters[t]);
    if (const auto own = given.find(tensor.name);
        own != given.end() && own->second->spec.dims.size() == tensor.shape.size()) {
      tensor.spec = own->second->spec;
      tensor.member = own->second->member;
      is_known = !cut_axes(tensor.spec).empty() || !tensor.member.axes.empty();
    }
    if (!is_known) cuts.left_whole.push_back(tensor.name);
    if (has_fsdp && !tensor.shape.empty() && (is_known || model.family.empty()) &&
        !contains(cut_axes(tensor.spec), "fsdp"))
      tensor.spec.dims.front().push_back({{"fsdp"}});
  }
}

std::pair<Plan, Cuts> cut_model(const Registry& registry, const Model& model, const Mesh& mesh, const Choices& choices,
                                const Modes& modes) {
  Draft draft(model, mesh, deal_blocks(blocks_of(model), mesh.size("pp"), choices.stages));
  Cuts cuts = cut_described(registry, *model.root, choices, modes, draft);
  cut_storage(model, choices, draft, cuts);
  return {std::move(draft.plan), std::move(cuts)};
}

/// Each is cut as the first of its stack is.
void add_later_members(const std::vector<FirstMember>& firsts, std::vector<PlannedTensor>& tensors) {
  if (firsts.empty()) return;
  std::vector<PlannedTensor> all;
  all.reserve(count_with_later_members(tensors.size(), firsts));
  auto next = tensors.begin();
  for (const FirstMember& first : firsts) {
    const auto own = std::span(tensors).subspan(first.start, first.size);
    const auto end = tensors.begin() + static_cast<std::ptrdiff_t>(first.start + first.size);
    all.insert(all.end(), std::exchange(next, end), end);
    for (std::int64_t index = 1; index < first.members; ++index) {
      const std::string number = std::to_string(index);
      for (const PlannedTensor& one : own) {
        // Built at its length, since a string that grows takes twice the room.
        std::string name(one.name.size() + number.size() - 1, '.');
        const auto digit = one.name.begin() + static_cast<std::ptrdiff_t>(first.number_at);
        std::copy(digit + 1, one.name.end(),
                  std::ranges::copy(number, std::copy(one.name.begin(), digit, name.begin())).out);
        all.push_back({std::move(name), one.dtype, one.shape, one.spec, one.stages, one.member});
        if (one.member.count == first.members) all.back().member.index = index;
      }
    }
  }
  all.insert(all.end(), next, tensors.end());
  tensors = std::move(all);
}

/// An axis that cuts nothing only multiplies the files, which is hardly ever what was meant.
void check_idle_axes(Plan& plan, const Alike& alike, const Choices& choices, std::set<std::string> used,
                     bool has_choices) {
  for (const auto& group : alike) {
    const PlannedTensor& tensor = plan.tensors[group.front()];
    for (std::string& axis : cut_axes(tensor.spec)) used.insert(std::move(axis));
    used.insert(tensor.member.axes.begin(), tensor.member.axes.end());
  }
  for (const auto& [name, size] : plan.mesh.axes()) {
    if (used.contains(name) || name == "pp" || cuts_no_weights(name)) continue;
    if (!contains(standard_axes, name)) {
      std::vector<std::string> known(standard_axes.begin(), standard_axes.end());
      known.emplace_back("vpp");
      throw Error(fmt::format("unknown key `{}`: no pattern or rule cuts over such a mesh axis", name),
                  {.where = origin_of_axis(choices, name), .works = suggest(name, known)});
    }
    if (size == 1) continue;
    if (plan.family.empty() && !has_choices) {
      throw Error(fmt::format("nothing says how to cut this model over {}", name),
                  {.where = origin_of_axis(choices, name),
                   .cause = "it is of no known family, and the job has no [[rule]]",
                   .works = "--family NAME if its tensors are named like one of those that `plugins` lists, or a job "
                            "file with rules"});
    }
    plan.notes.push_back(fmt::format("nothing is cut over {} = {}, so every tensor repeats along it", name, size));
  }
}

void note_unevenness(Plan& plan, const Alike& alike) {
  std::vector<std::string> names;
  for (const auto& group : alike) {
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
  plan.notes.push_back(
      fmt::format("the cut is uneven for {}; imbalance: the fullest rank holds {:.1f}% more than the mean",
                  some_of(names, 2), 100 * imbalance(bytes_per_rank(plan, alike))));
}

}  // namespace

Modes chosen_modes(const Registry& registry, const Model& model, const Mesh& mesh, const Choices& choices) {
  const Strategy& strategy = registry.get<Strategy>(choices.strategy);
  const std::string author = credit<Strategy>(registry, choices.strategy);
  Modes modes;
  try {
    modes = strategy.choose(registry, model, mesh, choices);
  } catch (const Infeasible&) {
    throw;
  } catch (...) {
    throw Error(fmt::format("{}: {}", author, current_failure()));
  }
  for (auto& [path, choice] : modes) {
    const auto module = path.empty() ? model.root : model.root->find_as<Module>(path);
    if (!module || module->kind.empty())
      throw Error(fmt::format("{}: it chose a mode for `{}`, which is no layer of the model", author, path));
    require_sound(choice, path, author);
    if (choice.where.empty() && !choice.mode.empty()) choice.where = author;
  }
  return modes;
}

Plan plan(const Registry& registry, const Model& model, const Mesh& mesh, const Choices& choices, const Modes& modes) {
  for (const auto& [path, choice] : modes) require_sound(choice, path, choice.where);
  Plan candidate = cut_model(registry, model, mesh, choices, modes).first;
  require_feasible(model, candidate, choices);
  return candidate;
}

Plan plan(const Registry& registry, const Model& model, const Mesh& mesh, const Choices& choices) {
  return plan_abridged(registry, model, {}, mesh, choices);
}

std::size_t count_with_later_members(std::size_t tensors, const std::vector<FirstMember>& firsts) {
  for (const FirstMember& first : firsts) tensors += first.size * static_cast<std::size_t>(first.members - 1);
  return tensors;
}

Plan plan_abridged(const Registry& registry, const Model& model, const std::vector<FirstMember>& firsts,
                   const Mesh& mesh, const Choices& choices) {
  auto [result, cuts] = cut_model(registry, model, mesh, choices, chosen_modes(registry, model, mesh, choices));
  add_later_members(firsts, result.tensors);
  const Alike alike = alike_tensors(result);
  check_idle_axes(result, alike, choices, std::move(cuts.axes), !choices.rules.empty() || model.undescribed.empty());
  require_feasible(model, result, choices, alike);
  if (!cuts.left_whole.empty() && (!model.family.empty() || mesh.stored().ranks() > mesh.size("fsdp"))) {
    result.notes.push_back(fmt::format(
        "{} {}, so kept and replicated: {}",
        model.family.empty() ? "no rule describes" : fmt::format("the family `{}` does not know", model.family),
        plural(std::ssize(cuts.left_whole), "tensor"), some_of(fold_numbered(cuts.left_whole), 6)));
  }
  note_unevenness(result, alike);
  return std::move(result);
}

std::vector<PlannedTensor> cuts_to_keep(const Model& model, const Plan& stored, const Mesh& mesh) {
  const auto is_gone = [&](const std::string& axis) {
    return axis == "fsdp" || (!mesh.has(axis) && !contains(standard_axes, axis));
  };
  std::vector<PlannedTensor> kept;
  for (const PlannedTensor& tensor : stored.tensors) {
    if (!model.undescribed.contains(tensor.name)) continue;
    kept.push_back({tensor.name, tensor.dtype, {}, without_axes(tensor.spec, is_gone), {}, tensor.member});
    std::erase_if(kept.back().member.axes, is_gone);
  }
  return kept;
}

Plan plan_given(const Registry& registry, std::vector<PlannedTensor> tensors, const Mesh& mesh) {
  const Model model{std::make_shared<Module>()};
  for (const PlannedTensor& tensor : tensors) {
    const auto parameter = std::make_shared<Parameter>();
    parameter->name = tensor.name;
    parameter->dtype = tensor.dtype;
    for (const std::int64_t size : tensor.shape) parameter->dims.push_back({size});
    if (model.root->find(tensor.name)) throw Error(fmt::format("two different tensors have the name {}", tensor.name));
    model.root->set(tensor.name, parameter);
  }
  const Stages no_blocks{.counts = Shape(static_cast<std::size_t>(mesh.size("pp")))};
  Plan result = plan(registry, model, mesh, {.stages = no_blocks, .given = std::move(tensors)}, {});
  result.cells.clear();
  return result;
}

Plan adopt_plan(const Registry& registry, const Model& model, const Plan& stored, const Mesh& more) {
  std::vector<Axis> axes = stored.mesh.axes();
  axes.insert(axes.end(), more.axes().begin(), more.axes().end());
  Draft draft(model, Mesh(std::move(axes)), stored.cells);
  // The stored plan says nothing of a base model, and a base must fit its adapter.
  if (!model.borrowed.empty())
    cut_described(registry, *model.root, {}, chosen_modes(registry, model, draft.plan.mesh, {}), draft);
  leave_the_rest_whole(draft.plan);
  const auto earlier = tensors_by_name(stored.tensors);
  for (PlannedTensor& tensor : draft.plan.tensors) {
    if (const auto old = earlier.find(tensor.name); old != earlier.end()) {
      tensor.spec = old->second->spec;
      tensor.member = old->second->member;
    }
  }
  for (const Parameter* weight : draft.quantised) cut_as_packed(*weight, draft);
  if (model.borrowed.empty()) for_each_node<Module>(*model.root, [&](const Module& one) { cut_addends(one, draft); });
  return std::move(draft.plan);
}

}  // namespace shardwright
