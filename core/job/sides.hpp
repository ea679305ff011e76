// A model as one end of a transfer: which logical tensors its own are made of.
#pragma once

#include <shardwright/transfer.hpp>

#include "job/input.hpp"

namespace shardwright {

/// A side's tensors with no sources, and without those that are tied to another of them.
StateDict state_of(const TransferSide& side);

/// Adds the patches and ties that the side's config gives it. `input` is a model of the same type.
TransferSide with_patches(const Context& context, const Input& input, TransferSide side);

/// The same for a model that was read from files, whose config is known to tie only tensors that are equal.
TransferSide planned_side(const Context& context, const Input& input, const Plan& plan, const StateDict& state);

/// What `split` would write. The input may have no values, or be only a config.
TransferSide side_to_write(const Context& context, Input& input);

}  // namespace shardwright
