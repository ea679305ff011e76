// Writing a planned model, in any format, so that it appears whole or not at all.
#pragma once

#include "job/input.hpp"

namespace shardwright {

/// Throws if writing `target` could harm the source, the job file, or an output that is not to be replaced.
void guard_output(const Context& context, const Input& input, const std::filesystem::path& target,
                  bool is_replaceable = false);

struct Written {
  std::int64_t files = 0;
  std::int64_t bytes = 0;
};

/// Writes to the job's output. With a `tag`, only the ranks that are written are read: see Checkpoint::tag.
Written write_checkpoint(const Context& context, const Input& input, const PlannedModel& planned,
                         const std::string& format, const std::optional<std::string>& tag = {});

}  // namespace shardwright
