// The result of `balance`, read back: its `layers` hold a grid of counts for each body and kind of recomputation.
#pragma once

#include <cstdint>
#include <shardwright/registry.hpp>
#include <shardwright/schedule.hpp>
#include <vector>

namespace shardwright {

inline constexpr std::int64_t max_stages = 256;
inline constexpr std::int64_t max_chunks = 32;
/// stages × chunks × micro-batches
inline constexpr std::int64_t max_forwards = 1 << 20;
/// Throws for a shape past the limits.
SHARDWRIGHT_API void require_within_limits(const PipelineShape& shape);

/// Programs also write whole numbers as `4.0`. These throw for any other real.
SHARDWRIGHT_API std::int64_t whole_from(const Data& value);
SHARDWRIGHT_API std::int64_t count_from(const Data& value, std::int64_t least);

/// [chunk][stage]
using CellGrid = std::vector<std::vector<std::int64_t>>;
/// Throws unless `rows` has that shape, and no number below `least`.
SHARDWRIGHT_API CellGrid grid_from(const Data& rows, std::int64_t chunks, std::int64_t stages, std::int64_t least);
/// One body's grids, by kind. Throws for a key that is no kind.
SHARDWRIGHT_API const Data::Table& grids_of(const Data& body);

/// A job's settings with its `pipeline.plan`, if it has one, turned into `mesh` and `pipeline` keys.
SHARDWRIGHT_API Data with_stage_plan(const Data& settings, const Registry& registry);

}  // namespace shardwright
