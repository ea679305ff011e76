// Joining a PEFT adapter to its base model.
#pragma once

#include "job/input.hpp"

namespace shardwright {

bool is_adapter(const Input& input);

/// The job's settings, with `base` filled in from the adapter's own config if the job gives none.
Data with_base(const Context& context, const Input& adapter);

void join_adapter(Model& model, const Registry& registry, const Input& adapter, Joining how);

/// A checkpoint's tensors by name, with plain dims.
StoredParameters stored_parameters(const Input& input);

}  // namespace shardwright
