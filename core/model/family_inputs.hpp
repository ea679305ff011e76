// Reads a family's [inputs].
#pragma once

#include "model/facts.hpp"
#include "model/variables.hpp"

namespace shardwright {

/// Those that the model's steps take, in that order, and then the optional ones.
std::vector<InputRule> input_rules(const Data& entries, const std::vector<std::string>& taken, Variables& variables);

/// Those of `entries` whose `when` holds.
std::vector<AssumedInput> assumed_inputs(const Data& entries, Variables& variables);

}  // namespace shardwright
