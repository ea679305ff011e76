// The order in which tensors lie in an output.
#pragma once

#include <shardwright/format.hpp>
#include <vector>

namespace shardwright {

/// The tensors' numbers, in an order that fills each file from its start, as far as the files agree on one. Where they
/// leave a choice, an earlier file is finished first.
std::vector<std::size_t> in_file_order(const Checkpoint& output);

}  // namespace shardwright
