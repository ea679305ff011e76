// From a checkpoint's tensors to a model: by its family, then by the job's rules, then by the names alone.
#pragma once

#include <shardwright/planner.hpp>
#include <string>
#include <vector>

#include "model/assembler.hpp"

namespace shardwright {

/// `family` may be empty. With no stored tensors, the tree comes from `config` alone. Weights are taken as quantised
/// if `config` says that they are.
Model describe(const Registry& registry, StoredParameters stored, const Data& config, const std::string& family,
               const std::vector<Rule>& rules, StackSizes alike = {});

}  // namespace shardwright
