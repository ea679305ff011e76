// The same logical tensors under other names, or stacked, fused or turned otherwise.
#pragma once

#include <shardwright/state_dict.hpp>
#include <shardwright/view.hpp>

namespace shardwright {

/// Makes each of `wanted` whose parts are all in `state`, which is arranged as `own`. The tensors that hold those parts
/// go, and the others stay. Values and dtypes are the state's, and training state follows its parameter. Throws if
/// shapes disagree, or if a part would be lost. Returns the names that went, or that now hold their parts otherwise.
std::vector<std::string> rearrange(StateDict& state, const Arrangement& own, const Arrangement& wanted);

/// Each logical tensor by itself, under its logical name.
Arrangement parts_of(const Arrangement& arrangement);

}  // namespace shardwright
