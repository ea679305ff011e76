// Rank files that were copied together by hand may fit each other in every shape, and still be of two models.
#pragma once

#include <shardwright/format.hpp>

namespace shardwright {

/// Throws if two of the files say that different jobs wrote them.
void require_one_job(const Checkpoint& checkpoint);

}  // namespace shardwright
