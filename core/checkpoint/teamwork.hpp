// How several processes write one output: who takes which tensors, and what they tell the first one.
#pragma once

#include <shardwright/format.hpp>
#include <string>
#include <vector>

#include "checkpoint/context.hpp"
#include "transfer/writer.hpp"

namespace shardwright {

/// Each process opens the source and plans for itself. On the first, this throws unless all have come to the same.
void require_same_source(const Context& context, const std::string& label, const Checkpoint& output);

/// For each tensor, whether it is this process's. Each has one stretch of the output, of about the same size, so that
/// few blocks of a file have two writers, and neighbouring reads join. Tensors that are computed together stay so.
std::vector<bool> own_stretch(const ProcessGroup& processes, const Checkpoint& output,
                              const std::vector<std::shared_ptr<const Source>>& sources,
                              const std::vector<bool>& wanted);

/// What the processes have found while writing, beside the checksums.
struct TeamReport {
  std::int64_t resumed_bytes = 0;
  /// The first few, and how many there are in all.
  std::vector<std::string> remarks{};
  std::int64_t remark_count = 0;
};

/// Gives the first process what all have found, and fills in its `output` with their checksums. This one knows those of
/// the pieces that are of its own tensors and in a file that `is_summed`.
TeamReport gather_reports(ProcessGroup& processes, Checkpoint& output, const std::vector<bool>& is_own,
                          const std::vector<bool>& is_summed, const WriteReport& report);

}  // namespace shardwright
