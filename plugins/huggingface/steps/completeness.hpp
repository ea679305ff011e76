// Signs that a checkpoint is not the whole model, where no family can tell.
#pragma once

#include <shardwright/open_model.hpp>

namespace shardwright::huggingface {

/// Throws for weights that ZeRO 3 or FSDP had put away when they were saved.
void require_gathered(const OpenModel& input);

/// Throws if the base's config would make a loader pass over trained tensors, or make up missing ones.
void require_fit_to_base(const OpenModel& input);

/// The table shows a lost rank, and the last block a lost stage.
bool has_configured_sizes(const OpenModel& input);

}  // namespace shardwright::huggingface
