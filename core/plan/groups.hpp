// Cutting quantised weights without unpacking them.
#pragma once

#include "plan/draft.hpp"

namespace shardwright {

/// Coarsens cuts until they fall on the edges of groups. Within a block, all tensors that share a dim change alike,
/// quantised or not, so that the ranks' shards still fit together.
void cut_on_groups(const Module& root, Draft& draft);

/// Gives a quantised weight's packed tensors its cut.
void cut_packed(const Parameter& weight, Draft& draft);

/// The reverse: gives the weight the cut of its packed tensors.
void cut_as_packed(const Parameter& weight, Draft& draft);

}  // namespace shardwright
