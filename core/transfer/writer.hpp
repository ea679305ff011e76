// Streams tensors into the pieces that a format arranged, checksumming as it goes.
#pragma once

#include <memory>
#include <shardwright/format.hpp>
#include <shardwright/source.hpp>
#include <shardwright/work.hpp>
#include <vector>

namespace shardwright {

class Verifier;

struct WriteOptions {
  /// For each file, whether it is written. It must exist already. The others' pieces are only checksummed,
  /// and not even read if the output has a tag.
  std::vector<bool> wanted;
  /// Sends data on to the disk while writing, so that little is left for the final sync.
  bool sync = true;
  /// The draft's journal, and this process's number in it. Empty if no later run may go on from this one.
  std::filesystem::path journal{};
  std::size_t process = 0;
  /// What the sources defer their checksums to, if anything. A run may be killed before those are judged, so the
  /// journal has the ones that each tensor leaves open, and whoever keeps the tensor takes them over.
  const Verifier* verifier = nullptr;
};

struct WriteReport {
  /// For each tensor, what its source had to say.
  std::vector<std::vector<std::string>> remarks;
  /// Of the tensors that an earlier run had finished.
  std::int64_t resumed_bytes = 0;
  /// Whether the storage's own DraftWriter took the bytes.
  bool is_gathered = false;
};

/// `sources` go with `output.tensors`, one each; a tensor whose source is null is left to another process.
/// Fills in the checksum of each piece that has room for one.
WriteReport write_tensors(Checkpoint& output, const std::vector<std::shared_ptr<const Source>>& sources,
                          const WriteOptions& options, Work& work);

}  // namespace shardwright
