// The patterns by which a user names tensors, as after `--drop`.
#pragma once

#include <string>

namespace shardwright {

/// Whether the pattern names the tensor, or a module that it lies in.
bool names_tensor(const std::string& pattern, const std::string& name);

}  // namespace shardwright
