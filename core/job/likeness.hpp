// --like: a run's tensors, stored as a release stores them.
#pragma once

#include "job/release.hpp"

namespace shardwright {

/// `state` has the plain, unrounded tensors of `model`, which the job made of `run`. With `HeadCopy::keep`, a tied
/// tensor is stored under each name that the release has for it.
void store_like(const Context& context, const Input& run, const Model& model, HeadCopy copy, StateDict& state);

}  // namespace shardwright
