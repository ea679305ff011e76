// From the state dict of a model that PEFT has wrapped, to a base with plain names and an adapter as PEFT saves one.
#pragma once

#include <shardwright/adapter_format.hpp>

namespace shardwright::peft {

/// As AdapterFormat::part. `is_saved` says that the checkpoint is an adapter's folder already.
Parted part_checkpoint(const OpenModel& model, const AdapterChoices& choices, bool is_saved, Checkpoint& checkpoint,
                       TrainingState& training);

}  // namespace shardwright::peft
