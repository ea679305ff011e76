// Writing tensors and their files, in any format, so that they appear whole or not at all.
#pragma once

#include <shardwright/format.hpp>
#include <shardwright/source.hpp>

#include "checkpoint/context.hpp"

namespace shardwright {

struct OpenCheckpoint;

/// Throws for more ranks than a checkpoint may have. Planning for that many would already be slow.
void require_storable(const Mesh& mesh);

/// All that an output holds, as its format stores it. Nothing is left to decide but where the bytes go.
struct Payload {
  std::string format;
  Plan plan{};
  /// One for each of the plan's tensors.
  std::vector<std::shared_ptr<const Source>> sources{};
  /// What the format starts from: the metadata, entries and provenance.
  Checkpoint start{};
  /// Each has a source or a literal.
  std::vector<SideFile> side_files{};
  /// The input as the user wrote it, and the folder that it lies in.
  std::string label{};
  Location folder{};
  /// What the sources read, if they defer its checksums. Those are judged once the tensors are written.
  std::shared_ptr<const OpenCheckpoint> input{};
};

/// Where and how to write.
struct Destination {
  /// As the job's [output] table says.
  static Destination from(const Registry& registry, const Data& output);

  Location path;
  bool force = false;
  bool sync = true;
  /// Null for all.
  Data only_ranks{};
  /// With a tag, only the ranks that are written are read: see Checkpoint::tag.
  std::optional<std::string> tag{};
  /// If set, each process has the values of only some ranks, and fills their files. These are this one's, ascending.
  std::optional<Shape> own_ranks{};
};

struct Written {
  std::int64_t files = 0;
  std::int64_t bytes = 0;
  /// Of the tensors that an earlier run had finished.
  std::int64_t resumed_bytes = 0;
};

Written write_payload(const Context& context, const Payload& payload, const Destination& destination);

}  // namespace shardwright
