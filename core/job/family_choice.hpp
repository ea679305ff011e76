// Which family describes a config, and what to say if none does.
#pragma once

#include "model/assembler.hpp"

namespace shardwright {

/// The config of the language model: the file's own, or in a multimodal one the nested table of a known model type,
/// with the file's other keys as defaults.
Data language_config(const Registry& registry, const Data& config);

/// Says that no family has the config's model type, names the one whose tensors are named most like `stored`, and
/// shows how to use it.
std::string unknown_type_advice(const Registry& registry, const Data& config, const std::vector<std::string>& stored);

}  // namespace shardwright
