// Signs that a checkpoint is not the whole model, though every file of it can be read.
#pragma once

#include <shardwright/open_model.hpp>

namespace shardwright::huggingface {

/// Throws for weights that ZeRO 3 or FSDP had put away when they were saved.
void require_gathered(const OpenModel& input);

/// See Auditor. The family tells; with none, the base's own tensors and the config's sizes do.
void require_base_fit(const OpenModel& input);
void require_complete(const OpenModel& input);
void require_whole_model(const OpenModel& input);

}  // namespace shardwright::huggingface
