// Storing a model's tensors as its library does, in memory or in files.
#pragma once

#include <map>

#include "job/input.hpp"

namespace shardwright {

/// The form that the input's tensors take on their way into a format.
Form form_to_write(const Context& context, const Input& input, const std::string& format);

/// Gives the state that form, and lists what changes in its account.
void arrange(const Context& context, StateDict& state, Form form);

/// A quantiser takes stacks apart, and may name the parts as no loader of plain weights does. If it has, gives the
/// dequantised state the saved form. Returns whether it did.
bool undo_unstacking(const Context& context, StateDict& state);

/// Stores as much of `state` as it can in the way that `pattern` is stored, so that the two can be compared. Nothing is
/// lost. Returns, for each tensor that it made, the name of one that it was made of.
std::map<std::string, std::string> arrange_like(const Context& context, StateDict& state, const StateDict& pattern);

/// Fills `in_memory` for each parameter that the library holds otherwise, or that has parts. `config` is the whole one.
void locate_in_memory(const Context& context, const Data& config, Module& root);

}  // namespace shardwright
