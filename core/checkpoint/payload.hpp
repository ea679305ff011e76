// All that an output holds, as its format stores it. Nothing is left to decide but where the bytes go.
#pragma once

#include <functional>
#include <memory>
#include <shardwright/format.hpp>
#include <shardwright/source.hpp>

namespace shardwright {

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
  /// Called once the tensors are read. Throws if the input was damaged. An earlier run read some if `is_resumed`.
  std::function<void(bool is_resumed)> finish{};
};

}  // namespace shardwright
