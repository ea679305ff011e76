// Whether this process runs a job alone, or with others that a launcher started beside it.
#pragma once

#include <memory>
#include <shardwright/registry.hpp>
#include <shardwright/runtime.hpp>

namespace shardwright {

/// The runtime that `chosen` names. For "auto", that of the launcher which started this very process. Else one that
/// needs no launcher; null if none is loaded.
///
/// Throws if "auto" finds this to be one of several tasks that cannot reach each other, unless each `may_work_alone`.
std::unique_ptr<World> join_world(const Registry& registry, const Data& chosen, bool may_work_alone);

}  // namespace shardwright
