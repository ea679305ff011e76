// Tensors are streamed in bands: boxes that are contiguous in row-major order and small enough to stay in cache.
// Whatever part of a band a piece holds is contiguous in that piece too. So a band costs one read for each
// source piece and one write for each target piece, in any two layouts, and no byte is read twice.
#pragma once

#include <shardwright/region.hpp>
#include <shardwright/values.hpp>

namespace shardwright {

/// A quick test that spares intersecting most pieces with most bands. It may say yes wrongly, but never no.
bool may_meet(const Region& a, const Region& b);

}  // namespace shardwright
