// A folder that several machines fill, each with its own ranks. It never holds the ranks of two jobs.
#pragma once

#include "checkpoint/context.hpp"
#include "checkpoint/occupant.hpp"
#include "storage/staging.hpp"

namespace shardwright {

/// The index that names the job, in a format that has none of its own for that.
inline constexpr std::string_view job_file_name = ".shardwright-job";

/// Moves the staged `names` into the target, in order. The first is an index that no other job writes alike.
///
/// Another job's checkpoint is refused. If forced, it is set aside as a whole before the first new file arrives, and
/// the machine that brings the last new file deletes it.
void publish_share(const Context& context, Staging& staging, const std::vector<std::string>& names,
                   const Incoming& incoming, bool is_forced);

}  // namespace shardwright
