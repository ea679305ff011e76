// Tensors that a trainer stores as matrices, where the model has more dims or fewer: a convolution over patches that
// is run as a linear layer, or a vector that is kept as a column ([row_shapes] in docs/namings.md).
#pragma once

#include <shardwright/state_dict.hpp>

#include "checkpoint/namings/naming.hpp"

namespace shardwright {

/// For reading. Gives the rows of the logical tensors their shapes.
void shape_rows(const Convention& convention, Checkpoint& checkpoint);

/// For writing. Makes those tensors matrices.
void flatten_rows(const Convention& convention, StateDict& logical);

}  // namespace shardwright
