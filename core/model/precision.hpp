// The tensors that a cast must not round.
#pragma once

#include <set>

#include "model/assembler.hpp"

namespace shardwright {

/// Those that the family, its layers or the conventions name; and of those that nothing describes, a small f32 one
/// among 16-bit ones, since whoever cast the rest passed it over. `family` may be empty, and need not fit the weights.
std::set<std::string> precise_tensors(const Registry& registry, const std::string& family, const Data& config,
                                      const StoredParameters& stored);

}  // namespace shardwright
