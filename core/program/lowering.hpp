// From a change of spec to the collectives that make it.
#pragma once

#include <shardwright/program.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// One collective, and how it leaves the tensor.
struct Reshard {
  Collective collective;
  std::vector<std::string> axes;
  Spec spec;
};

/// Whether every rank holds the same under both specs.
bool lie_alike(const Shape& shape, const Spec& a, const Spec& b, const Mesh& mesh);

/// The one collective that does it all: a copy, if no other does. `to` may be partial only over axes that `from` is.
Reshard one_collective(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh);

/// Slices and reductions come first, since they leave less to send; then an all-to-all, then an all-gather. Where
/// those would bring a rank elements that it does not want, a copy does the rest. Empty if the specs lie alike.
std::vector<Reshard> lower_reshard(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh);

}  // namespace shardwright
