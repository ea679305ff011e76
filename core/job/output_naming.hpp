// Writing a model under a trainer's or an engine's names.
#pragma once

#include <shardwright/state_dict.hpp>

#include "job/input.hpp"

namespace shardwright {

/// Whether an output in this format takes the input's training state.
bool keeps_training_state(const Context& context, const std::string& format);

/// The naming that an output follows; empty if it keeps the model's names. Such a naming fixes its own cuts.
std::string output_naming(const Context& context, const Input& input, const std::string& format);

/// Gives `state`, which holds `model`, the naming's tensors. Returns their plan on a stored mesh, and what the format
/// needs to know besides.
std::pair<Plan, Provenance> apply_naming(const Context& context, const Input& input, const std::string& format,
                                         const Model& model, const Mesh& mesh, StateDict& state);

}  // namespace shardwright
