// Joins an adapter's tensors to a module tree, by the plugin that its config names.
#pragma once

#include <shardwright/adapter.hpp>
#include <shardwright/registry.hpp>

#include "model/assembler.hpp"

namespace shardwright {

/// Folds the adapter into the weights, or else attaches it. The key `kind_key` names the plugin. Throws for a key of
/// `config` that the plugin does not understand, unless it is one of `allowed_keys`.
void adapt(const std::shared_ptr<Module>& root, const Registry& registry, const Data& config,
           const std::string& kind_key, const Adapter::Tensors& tensors, bool folds,
           const std::vector<std::string>& allowed_keys);

/// With no family, a tree lacks the head that its `config` ties to the `table`. This adds that tie if one of an
/// adapter's `tensors` is for either, so that the adapter can treat them apart.
void add_implied_head(Module& root, const Registry& registry, const Data& config, const std::string& table,
                      const StoredParameters& tensors);

}  // namespace shardwright
