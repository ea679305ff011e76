// Writing a model under a trainer's or an engine's names.
#pragma once

#include <shardwright/state_dict.hpp>

#include "job/input.hpp"

namespace shardwright {

/// Whether an output in this format takes the input's training state.
bool keeps_training_state(const Context& context, const std::string& format);

/// The naming that an output follows; empty if it keeps the model's names. Such a naming makes its own cuts, so
/// of a plan only the mesh counts.
std::string output_naming(const Context& context, const Input& input, const std::string& format);

/// Gives `state` the naming's tensors and `plan` its cuts. Returns what the format needs to know besides.
Provenance apply_naming(const Context& context, const Input& input, const std::string& format, StateDict& state,
                        Plan& plan);

}  // namespace shardwright
