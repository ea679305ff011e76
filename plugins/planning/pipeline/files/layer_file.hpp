// The layer JSON of SAPP: `layers_description`, a list of HEAD, BODY and TAIL entries.
#pragma once

#include <functional>
#include <shardwright/data.hpp>

#include "pipeline/problem.hpp"

namespace shardwright::pipeline {

using Warn = std::function<void(const std::string&)>;

/// The key of a kind's activations. A body offers the kinds whose key it has.
std::string_view activation_key(Recompute kind);

/// The layers alone: the limit and the constant are left at 0. With `twice_forward`, a plain backward takes twice the
/// forward whatever the file says, as in SAPP's simulator.
Problem read_layers(const Data& file, bool twice_forward, const Warn& warn);

/// The mean of several profiles of one model. Throws unless they have the same bodies.
Problem mean_layers(const std::vector<Problem>& profiles, const Warn& warn);

}  // namespace shardwright::pipeline
