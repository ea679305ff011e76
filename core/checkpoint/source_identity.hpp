// Telling that two machines read the same values, without reading them. A commit, ETags or a native job id can show it.
#pragma once

#include <optional>
#include <shardwright/format.hpp>
#include <string>

#include "checkpoint/context.hpp"

namespace shardwright {

/// Adds the files of a checkpoint that has just been read to the originals. Its extents must be settled.
void watch_weights(Originals& originals, const Checkpoint& checkpoint, const std::string& format, bool is_model);

/// All that can cheaply be known of the originals' contents. It depends on no path and no machine.
std::string known_contents(const Context& context);

/// For Checkpoint::tag: a checksum of all that decides a job's values, whichever ranks it writes and wherever it runs.
/// Nothing if only reading the values can tell this job from others.
std::optional<std::string> tag_of_job(const Context& context, const Plan& plan);

}  // namespace shardwright
