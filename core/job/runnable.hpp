// A run that passes over part of its model would compute something else, and still agree with itself.
#pragma once

#include <shardwright/model.hpp>
#include <shardwright/program.hpp>

#include "checkpoint/context.hpp"

namespace shardwright {

/// Throws for a tensor in a block or a layer that `program` does not read; and, if the family is another model type's,
/// for config keys that it takes no account of. `is_judged` says that a reference's outputs will show whether those
/// keys matter. The setting `allow_key` names tensors and keys to pass over.
void require_runnable(const Context& context, const Model& model, const Program& program, bool is_judged);

}  // namespace shardwright
