// One random test of a layer's mode: cut that way, it must compute what it does whole, and decode as it computes
// in one pass.
#pragma once

#include <shardwright/registry.hpp>

#include "execute/op_trial.hpp"

namespace shardwright {

/// Sizes that the mode cannot cut pass with nothing cut. A layer with no forward pass is only planned.
Trial try_mode(const Registry& registry, const std::string& kind, const std::string& pattern, const std::string& mode,
               std::uint32_t seed);

}  // namespace shardwright
