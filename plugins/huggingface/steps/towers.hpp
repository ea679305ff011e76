// A multimodal config beside a run that has only the language model. A loader would make up what is missing.
#pragma once

#include <shardwright/open_model.hpp>

namespace shardwright::huggingface {

/// Gives a language model that was trained alone its own part of the config, if transformers has a class for it.
void unnest_config(const OpenModel& input, StateDict& state);

/// Throws if the run lacks a tower that its config describes, and the job takes it from nowhere.
void require_towers(const OpenModel& input);

}  // namespace shardwright::huggingface
