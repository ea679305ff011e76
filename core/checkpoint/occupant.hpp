// What is at an output's place already: the one checkpoint that a job may replace, and all else.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <shardwright/registry.hpp>
#include <string>
#include <vector>

#include "base/file.hpp"

namespace shardwright {

/// Of a folder that the files of an earlier job wait in, until those that replace them have all arrived.
inline constexpr std::string_view aside_prefix = ".replaced-";

/// The names that a job writes, below its output.
struct Incoming {
  /// Of all ranks.
  std::vector<std::string> weights;
  std::vector<std::string> side_files;
  /// They take work to find out, so this is called only if it matters.
  std::function<std::vector<std::string>()> indexes;
};

struct Occupant {
  /// The checkpoint's weights, indexes and side files, as they were found. Empty if there is no checkpoint.
  std::map<std::string, Stamp> own{};
  /// Its model card, a trainer's state and the like. They go if the folder is replaced, but not if only its files are.
  std::vector<std::string> papers{};
  /// All other files. A folder that has only such files is given as a whole, with a closing slash.
  std::vector<std::string> others{};
};

/// No files if it is none, or cannot be read.
Checkpoint checkpoint_at(const Registry& registry, const std::filesystem::path& path);

/// Those of the others that are steps of a training run.
std::vector<std::string> steps_beside(const std::filesystem::path& target, const Occupant& occupant);

/// Those of the others that are named as weights of the checkpoint's model, and would pass for its successor's.
std::vector<std::string> weights_beside(const Occupant& occupant);

/// What it cannot show to be the checkpoint's is among the others. A damaged checkpoint is still one.
Occupant occupant_of(const Registry& registry, const std::filesystem::path& target, const Incoming& incoming);

/// Lets occupant_of() know these files again, whatever their names, for as long as they keep their place in the folder.
/// It does nothing on a file system without extended attributes.
void mark_as_written(const std::filesystem::path& folder, const std::vector<std::string>& names);

}  // namespace shardwright
