// From a checkpoint's tensors to a module tree: by its family, then by the job's rules, then by the names alone.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "model/assembler.hpp"
#include "plan/choices.hpp"

namespace shardwright {

struct Model {
  std::shared_ptr<Module> root;
  /// Empty if there is none.
  std::string family;
  /// The tensors that neither the family nor a rule describes.
  std::set<std::string> undescribed;
  /// An adapter's tensors, which lie in the tree under other paths than their names.
  std::set<std::string> added{};
  /// If the checkpoint is an adapter, its base's weights: they are run, but are no part of the plan.
  std::set<std::string> borrowed{};
};

/// The dtype that a config gives its weights.
DType config_dtype(const Data& config);

/// `family` may be empty. With no stored tensors, the tree comes from `config` alone. Weights are taken as quantised
/// if `config` says that they are.
Model describe(const Registry& registry, StoredParameters stored, const Data& config, const std::string& family,
               const std::vector<Rule>& rules);

}  // namespace shardwright
