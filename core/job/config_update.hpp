// Keeping config.json true to the weights beside it.
#pragma once

#include "job/input.hpp"

namespace shardwright {

/// The new text of config.json if a cast or dequantising has outdated it, and otherwise nothing. `options` is [output].
std::string updated_config(const Input& input, const Plan& plan, const Data& options);

}  // namespace shardwright
