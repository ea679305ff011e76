// Joins an adapter's tensors to a module tree, by the plugin that its config names.
#pragma once

#include <shardwright/adapter.hpp>
#include <shardwright/registry.hpp>

namespace shardwright {

/// Folds the adapter into the weights, or else attaches it. Throws for a key of `config` that the plugin does not
/// understand, unless it is one of `allowed_keys`.
void adapt(const std::shared_ptr<Module>& root, const Registry& registry, const Data& config,
           const Adapter::Tensors& tensors, bool folds, const std::vector<std::string>& allowed_keys);

}  // namespace shardwright
