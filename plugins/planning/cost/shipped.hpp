// Description files that are shipped by name, or are the user's own: GPUs and trainers.
#pragma once

#include <filesystem>
#include <shardwright/data.hpp>
#include <string>
#include <vector>

namespace shardwright::cost {

struct Shelf {
  /// Below shipped_data_folder().
  std::string_view folder;
  /// What one of its files is called in messages.
  std::string_view noun;

  std::vector<std::string> names() const;
  /// The file for a shipped name, in any letter case, or for a path from `base`. Empty if there is none.
  std::filesystem::path find(const std::string& name, const std::filesystem::path& base) const;
  /// The same, but throws with the names that there are.
  std::filesystem::path locate(const std::string& name, const std::filesystem::path& base,
                               const std::string& where) const;
  /// A file's keys, laid over those of the one that it `extends`.
  Data read(const std::filesystem::path& file, int depth = 0) const;
};

inline constexpr Shelf gpu_shelf{"gpus", "GPU"};
inline constexpr Shelf trainer_shelf{"stacks", "stack"};

}  // namespace shardwright::cost
