// Two sources of one model's files: what was trained, and the base that it started from. The base only fills gaps.
#pragma once

#include <shardwright/state_dict.hpp>

namespace shardwright::huggingface {

/// Gives a checkpoint the files that it lacks, and a config if it has none. Returns whether the config is the base's.
bool fill_gaps(StateDict& state, const StateDict& base);

/// Gives a model that an adapter is folded into the tokenizer and the other files that the adapter was trained with.
void take_adapter_files(StateDict& state, const StateDict& adapter);

}  // namespace shardwright::huggingface
