// Keys that a loader needs in the config beside its own tensors, and the model does not: [amended] in docs/namings.md.
#pragma once

#include <shardwright/state_dict.hpp>

#include "checkpoint/namings/naming.hpp"

namespace shardwright {

/// For writing. Sets those keys that the config lacks, and returns a record for unamended(); null if it set none.
Data amend(const Convention& convention, StateDict& state);

/// The config as it was before.
Data unamended(Data config, const Data& record);

}  // namespace shardwright
