// Many files under a small limit on open descriptors.
#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <shardwright/format.hpp>
#include <vector>

#include "base/file.hpp"

namespace shardwright {

/// The first files asked for stay open; the rest are opened for each use. Bands visit files in a cycle, on
/// which closing the least recently used would miss every time. Thread-safe.
class FilePool {
 public:
  FilePool(const Checkpoint& checkpoint, File::Mode mode);

  std::shared_ptr<const File> open(std::size_t index) const;
  /// Whether the file stays open after its use.
  bool keeps(std::size_t index) const;
  const std::filesystem::path& path(std::size_t index) const { return paths_[index]; }

 private:
  std::vector<std::filesystem::path> paths_;
  File::Mode mode_;
  mutable std::mutex mutex_;
  mutable std::vector<std::shared_ptr<const File>> kept_;
  mutable std::size_t room_;
};

}  // namespace shardwright
