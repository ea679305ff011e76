// --quantise: choosing the weights that a scheme packs, and saying so in the config.
#pragma once

#include "job/input.hpp"

namespace shardwright {

/// `state` is what the job has made of `input`: plain tensors, with a config that describes them.
void quantise_by_scheme(const Context& context, const Input& input, StateDict& state);

/// The quantisation config of the scheme that a setting names, if it left no weight plain.
Data config_of_scheme(const Registry& registry, const Data& name);

}  // namespace shardwright
