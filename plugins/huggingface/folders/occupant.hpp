// What is at an output's place already: the one checkpoint that a job may replace, and all else.
#pragma once

#include <shardwright/finder.hpp>

namespace shardwright::huggingface {

/// No files if it is none, or cannot be read.
Checkpoint checkpoint_at(const Registry& registry, const Location& path);

Occupant survey_place(const Registry& registry, const Incoming& incoming);

}  // namespace shardwright::huggingface
