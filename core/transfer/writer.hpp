// Streams tensors into the pieces that a format arranged, checksumming as it goes.
#pragma once

#include <memory>
#include <shardwright/format.hpp>
#include <shardwright/source.hpp>
#include <vector>

#include "base/work.hpp"

namespace shardwright {

struct WriteOptions {
  /// For each file, whether it is written. It must exist already. The others' pieces are only checksummed,
  /// and not even that if the output has a tag.
  std::vector<bool> wanted;
  /// Sends data on to the disk while writing, so that little is left for the final sync.
  bool sync = true;
};

/// `sources` go with `output.tensors`, one each; a tensor whose source is null is left to another process.
/// Fills in the checksum of each piece that has room for one.
void write_tensors(Checkpoint& output, const std::vector<std::shared_ptr<const Source>>& sources,
                   const WriteOptions& options, Work& work);

}  // namespace shardwright
