// The keys of a config that a family takes no account of.
#pragma once

#include <shardwright/data.hpp>

namespace shardwright {

/// Those that none of the family's expressions reads, and that it does not know to be harmless. A key that is null or
/// empty asks for nothing.
std::vector<std::string> unread_keys(const Data& description, const Data& config);

}  // namespace shardwright
