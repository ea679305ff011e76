// The keys of a trainer's saved state that its format does not read.
#pragma once

#include "gatherer.hpp"

namespace shardwright {

/// Accounts for each key of `state` that `is_read` denies. Bookkeeping is left out. Weights, which a training script
/// may have added to the state, are an objection.
void account_for_other_keys(Gatherer& gatherer, const pickle::Value& state,
                            const std::function<bool(const std::string&)>& is_read);

}  // namespace shardwright
