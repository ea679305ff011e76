// What the program that loads a naming's tensors insists on: none that its model lacks, and all that it has.
#pragma once

#include <set>

#include "checkpoint/namings/naming.hpp"

namespace shardwright {

/// Whether that program refuses tensors that it does not know. A naming says so by having [counts].
bool takes_known_tensors_only(const Convention& convention);

/// Whether a mapping is written for the tensor that fills its holes so.
bool is_written(const Convention& convention, const Convention::Mapping& mapping, const Captures& captures);

/// Throws unless `stored` has every tensor of the `required` mappings.
void require_demanded(const Convention& convention, const std::set<std::string>& stored);

}  // namespace shardwright
