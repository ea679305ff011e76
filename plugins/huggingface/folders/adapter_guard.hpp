// An adapter is of no use without a model, so it never takes the place of one. Any other output passes.
#pragma once

#include <shardwright/finder.hpp>

namespace shardwright::huggingface {

/// Throws if writing the target could harm the base that the adapter's config names, whether or not the job opened it.
void guard_adapters_base(const Registry& registry, const Incoming& output);

/// Throws if the target holds a whole model, even a damaged one.
void guard_whole_model(const Registry& registry, const Incoming& output);

}  // namespace shardwright::huggingface
