// Reading pairs of tensors, and saying how they differ.
#pragma once

#include "commands/check/pairs.hpp"

namespace shardwright {

/// Reads all of our tensors, and fills in each pair's difference.
void compare_values(std::vector<Pair>& pairs, Work& work);

/// Adds a problem for each pair that differs, and returns them as data. `explained` gets the same problems, with their
/// likely causes.
Data::List add_differences(const std::vector<Pair>& pairs, const Context& context, Findings& findings,
                           std::vector<std::string>& explained);

}  // namespace shardwright
