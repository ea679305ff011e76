// From a family's description and a config to the model.
#pragma once

#include <shardwright/model.hpp>

#include "model/assembler.hpp"

namespace shardwright {

/// Set beside a block's steps in a resolved description: whether a shipped file wrote them.
inline constexpr const char* shipped_steps_key = "shardwright.shipped";

Model build_tree(const Data& description, const Data& config, Assembler& assembler);

/// A block's modules and bare parameters in running order, then those that no step uses.
std::vector<std::string> roles_in(const Data& block);

}  // namespace shardwright
