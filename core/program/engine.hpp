// The factor engine: forward, reverse and gradient inference from one signature.
//
// A cut spreads from one operand's dim to every dim of its factor, first come first served. So each tensor reads its
// spec from its factors, and a result is partial over the axes of each cut factor that it lacks. A gradient has the
// factors of its tensor, so the backward pass needs no rule of its own.
#pragma once

#include <shardwright/op.hpp>

namespace shardwright {

Inference infer_by_factors(const Op& op, const Request& request);

/// Throws for a spec of the wrong length, or one that uses an axis twice.
void require_sound(const Operand& operand);

}  // namespace shardwright
