// Meshes, specs and regions as Data, for JSON output and for the native format.
#pragma once

#include <shardwright/data.hpp>
#include <shardwright/spec.hpp>

namespace shardwright {

/// Axes of size 1 are left out, so that naming one changes no byte of a checkpoint.
SHARDWRIGHT_API Data to_data(const Mesh& mesh);
SHARDWRIGHT_API Data to_data(const Spec& spec);
/// [index, count, axes]: short, since a manifest may hold a hundred thousand.
SHARDWRIGHT_API Data to_data(const Member& member);
SHARDWRIGHT_API Data to_data(const Region& region);

SHARDWRIGHT_API Mesh mesh_from(const Data& data);
SHARDWRIGHT_API Spec spec_from(const Data& data);
SHARDWRIGHT_API Member member_from(const Data& data);
/// Throws unless the ranges ascend and lie within `shape`.
SHARDWRIGHT_API Region region_from(const Data& data, const Shape& shape);

}  // namespace shardwright
