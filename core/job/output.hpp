// Writing a planned model, in any format, so that it appears whole or not at all.
#pragma once

#include "job/input.hpp"

namespace shardwright {

/// Throws for more ranks than a checkpoint may have. Planning for that many would already be slow.
void require_storable(const Mesh& mesh);

struct Written {
  std::int64_t files = 0;
  std::int64_t bytes = 0;
  /// Of the tensors that an earlier run had finished.
  std::int64_t resumed_bytes = 0;
};

/// Writes to the job's output. With a `tag`, only the ranks that are written are read: see Checkpoint::tag.
Written write_checkpoint(const Context& context, const Input& input, const PlannedModel& planned,
                         const std::string& format, const std::optional<std::string>& tag = {});

}  // namespace shardwright
