// A small tensor that a trainer stores less a constant, such as a norm's scale less 1 (`plus` in docs/namings.md).
#pragma once

#include <shardwright/state_dict.hpp>

#include "transfer/stored_source.hpp"

namespace shardwright {

/// Adds `plus` to a tensor in `files`, whose values then lie in a literal piece. It keeps its dtype if that holds every
/// sum, and else is f32. One that shift_for_storing() widened goes back to the model's `usual` dtype in the same way.
void shift_stored(const std::shared_ptr<const OpenCheckpoint>& files, double plus, DType usual, StoredTensor& tensor,
                  Account& account);

/// Subtracts `plus`. The result is f64 unless the tensor's own dtype holds every difference, so that nothing is lost.
void shift_for_storing(double plus, StateDict::Tensor& tensor, Account& account);

}  // namespace shardwright
