// Storing a model's tensors as its library does, in memory or in files.
#pragma once

#include <shardwright/model_library.hpp>

#include "checkpoint/context.hpp"

namespace shardwright {

/// Gives the state that form, and lists what changes in its account.
void arrange(const Context& context, StateDict& state, Form form);

/// Fills `in_memory` for each parameter that the library holds otherwise, or that has parts. `config` is the whole one.
void locate_in_memory(const Context& context, const Data& config, Module& root);

}  // namespace shardwright
