// Cutting quantised weights without unpacking them.
#pragma once

#include <shardwright/module.hpp>

namespace shardwright {

/// Coarsens cuts until they fall on the edges of groups. Within a block, all tensors that share a dim change alike,
/// quantised or not, so that the ranks' shards still fit together.
void cut_on_groups(const Module& root);

/// Gives a quantised weight's packed tensors its cut.
void cut_packed(const Parameter& weight);

/// The reverse: the weight's spec, from those of its packed tensors.
Spec spec_from_packed(const Parameter& weight);

}  // namespace shardwright
