// An adapter is of no use without a model, so it never takes the place of one. Any other payload passes.
#pragma once

#include "checkpoint/context.hpp"
#include "checkpoint/payload.hpp"

namespace shardwright {

/// Throws if writing `target` could harm the base that the adapter's config names, whether or not the job opened it.
void guard_adapters_base(const Context& context, const Payload& payload, const std::filesystem::path& target);

/// Throws if `target` holds a whole model, even a damaged one.
void guard_whole_model(const Context& context, const Payload& payload, const std::filesystem::path& target);

}  // namespace shardwright
