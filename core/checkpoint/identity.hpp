// Whether two runs are of the same job, so that one may go on from the other.
#pragma once

#include <shardwright/format.hpp>

#include "checkpoint/context.hpp"

namespace shardwright {

/// Where each piece goes.
std::string layout_text(const Checkpoint& output);

/// A checksum of all that decides the bytes of an arranged output: the source's files as they are now, the settings,
/// the code, and where each piece goes. Paths, threads and the machine are no part of it.
std::uint64_t run_identity(const Context& context, const std::string& format, const Checkpoint& output);

/// A checksum of a written output, all ranks and side files included. Machines that would write the same bytes agree
/// on it, whichever copy of the source they read.
std::uint64_t job_of(const std::string& format, const Checkpoint& output);
/// The same, for a format that has a `text` of its own for all but the tensors' values.
std::uint64_t job_id(std::string_view text, const Checkpoint& output);
/// The id that a format's files for each rank will have.
std::uint64_t id_of_job(const std::string& format, const Plan& plan, const Checkpoint& output);
/// The id of the ranks in a folder. Nothing if it has none, or if its index shows another layout than the output's.
std::optional<std::uint64_t> job_in_folder(const Location& folder, const std::string& format, const Plan& plan,
                                           const Checkpoint& output);

}  // namespace shardwright
