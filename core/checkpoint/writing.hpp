// Writing tensors and their files, in any format, so that they appear whole or not at all.
#pragma once

#include "checkpoint/context.hpp"
#include "checkpoint/payload.hpp"

namespace shardwright {

/// Throws for more ranks than a checkpoint may have. Planning for that many would already be slow.
void require_storable(const Mesh& mesh);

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
};

struct Written {
  std::int64_t files = 0;
  std::int64_t bytes = 0;
  /// Of the tensors that an earlier run had finished.
  std::int64_t resumed_bytes = 0;
};

Written write_payload(const Context& context, const Payload& payload, const Destination& destination);

}  // namespace shardwright
