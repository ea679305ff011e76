// The settings that say how a checkpoint is to be read. Every command with a model takes them.
#pragma once

#include "job/options.hpp"

namespace shardwright {

std::vector<Option> checkpoint_options();

}  // namespace shardwright
