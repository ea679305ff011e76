// From a family's description and a config to the model.
#pragma once

#include <shardwright/model.hpp>

#include "model/assembler.hpp"

namespace shardwright {

Model build_tree(const Data& description, const Data& config, Assembler& assembler);

}  // namespace shardwright
