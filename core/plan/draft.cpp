#include "plan/draft.hpp"

#include <fmt/format.h>

#include <numeric>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <unordered_set>

#include "model/encoded.hpp"
#include "model/tree.hpp"
#include "plan/stages.hpp"

namespace shardwright {

Draft::Draft(const Model& model, Mesh mesh, std::vector<std::vector<std::string>> cells) {
  plan.mesh = std::move(mesh);
  plan.family = model.family;
  plan.cells = std::move(cells);
  std::size_t plain = 0;
  std::size_t packed = 0;
  std::size_t weights = 0;
  for_each_node<Parameter>(*model.root, [&](const Parameter& one) {
    ++(one.encoded ? weights : plain);
    packed += one.encoded ? one.encoded->tensors.size() : 0;
  });
  plan.tensors.reserve(plain + packed);
  plan.unstored.reserve(weights);
  slots_.reserve(plain + packed + weights);

  const std::map<std::string, std::int64_t> placed = cells_of(*model.root, plan.cells);
  const auto add_in = [&](std::int64_t cell) {
    return [&, cell](const std::string& path, const NodePtr& node) {
      if (const auto* parameter = node_as<Parameter>(*node)) add(model, path, *parameter, cell);
      return true;
    };
  };
  walk("", *model.root, [&](const std::string& path, const NodePtr& node) {
    const auto found = placed.find(path);
    if (found == placed.end()) return add_in(every_cell)(path, node);
    add_in(found->second)(path, node);
    if (const auto* branch = node_as<Branch>(*node)) walk(path, *branch, add_in(found->second));
    return false;
  });

  std::unordered_set<std::string_view> names(plan.tensors.size());
  for (const PlannedTensor& tensor : plan.tensors) {
    if (!names.insert(tensor.name).second)
      throw Error(fmt::format("two different tensors have the name {}", tensor.name));
  }
}

PlannedTensor& Draft::of(const Parameter& parameter) {
  const Slot& slot = slots_.at(&parameter);
  return (slot.is_stored ? plan.tensors : plan.unstored)[slot.number];
}

void Draft::add(const Model& model, const std::string& path, const Parameter& parameter, std::int64_t cell) {
  const bool is_borrowed = model.borrowed.contains(parameter.name);
  const bool is_new = list(path, parameter, !is_borrowed && !parameter.encoded, cell);
  if (is_borrowed) return;
  const std::string& name = parameter.name.empty() ? of(parameter).name : parameter.name;
  if (path != name && !model.added.contains(name)) plan.ties[path] = name;
  if (!parameter.encoded) return;
  if (is_new) quantised.push_back(&parameter);
  for (const auto& packed : parameter.encoded->tensors) list(path, *packed, true, cell);
}

bool Draft::list(const std::string& path, const Parameter& parameter, bool is_stored, std::int64_t cell) {
  std::vector<PlannedTensor>& tensors = is_stored ? plan.tensors : plan.unstored;
  const auto [slot, is_new] = slots_.try_emplace(&parameter, Slot{tensors.size(), is_stored});
  slot->second.is_tied = !is_new;
  if (is_new) {
    tensors.push_back({parameter.name.empty() ? path : parameter.name, parameter.dtype, parameter.shape(), {}, {}});
    if (is_stored) parameters.push_back(&parameter);
  }
  Shape& stages = tensors[slot->second.number].stages;
  const std::int64_t pp = plan.mesh.size("pp");
  if (cell == every_cell) {
    stages.resize(static_cast<std::size_t>(pp));
    std::iota(stages.begin(), stages.end(), 0);
  } else if (!contains(stages, cell % pp)) {
    stages.insert(std::ranges::upper_bound(stages, cell % pp), cell % pp);
  }
  return is_new;
}

PlanIndex::PlanIndex(const Plan& plan, bool firsts_only)
    : plan_(plan), by_name_(firsts_only ? 0 : plan.tensors.size() + plan.unstored.size()) {
  // A quantised weight may have the name of one of its packed tensors.
  for (const auto* tensors : {&plan.unstored, &plan.tensors}) {
    for (const PlannedTensor& tensor : *tensors) {
      if (!firsts_only || tensor.member.index == 0) by_name_.try_emplace(tensor.name, &tensor);
    }
  }
}

const PlannedTensor* PlanIndex::find(const std::string& path, const Parameter& parameter) const {
  const std::string& own = parameter.name.empty() && plan_.ties.contains(path) ? plan_.ties.at(path) : path;
  const auto found = by_name_.find(parameter.name.empty() ? own : parameter.name);
  return found == by_name_.end() ? nullptr : found->second;
}

const PlannedTensor& PlanIndex::of(const std::string& path, const Parameter& parameter) const {
  const PlannedTensor* tensor = find(path, parameter);
  if (tensor != nullptr && std::ranges::equal(tensor->shape, parameter.dims, {}, {}, &Dim::size)) return *tensor;
  throw Error(fmt::format("the plan has no tensor for {} {}", path, bracketed(parameter.shape())),
              {.cause = "it was made for another model"});
}

}  // namespace shardwright
