// Which family describes a config, and what to say if none does.
#pragma once

#include "model/assembler.hpp"
#include "model/reading.hpp"

namespace shardwright {

/// Says that no family has the config's model type, names the one that fits `stored` and the config best, and shows
/// how to use it.
std::string unknown_type_advice(const Registry& registry, const Data& config, const StoredParameters& stored);

}  // namespace shardwright
