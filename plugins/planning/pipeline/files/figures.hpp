// Reading one time, size or count, wherever it was typed.
#pragma once
#include <shardwright/data.hpp>

namespace shardwright::pipeline {

/// A number that is not negative, and small enough that sums of such stay finite.
double figure_from(const Data& value);
/// A bare number of MB, or a size with a unit. Profilers write MB for MiB too, so a GB is 1000 and a GiB 1024 of
/// them: either way, the limit is never taken for more than was meant.
double megabytes_from(const Data& size);

/// Programs also write whole numbers as `4.0`. These throw for any other real.
std::int64_t whole_from(const Data& value);
std::int64_t count_from(const Data& value, std::int64_t least);

}  // namespace shardwright::pipeline
