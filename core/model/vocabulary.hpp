// The tensors that have a row for each token.
#pragma once

#include <shardwright/config.hpp>

#include "model/assembler.hpp"

namespace shardwright {

/// Whatever their rows, which need not be as many as the config says. With no family, their names tell.
Vocabulary vocabulary_of(const Registry& registry, const std::string& family, const Data& config,
                         const StoredParameters& stored);

}  // namespace shardwright
