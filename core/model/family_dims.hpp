// The dims that a family defines for the modules of a block or a layer.
#pragma once

#include <shardwright/layer.hpp>

#include "model/variables.hpp"

namespace shardwright {

/// `known`, and those that the entries of a `dims` table define.
Dims with_defined(Dims known, const Data& entries, Variables& variables);

}  // namespace shardwright
