// Many files under a small limit on open descriptors.
#pragma once

#include <memory>
#include <mutex>
#include <shardwright/format.hpp>
#include <shardwright/storage.hpp>
#include <vector>

namespace shardwright {

/// The first files asked for stay open; the rest are opened for each use. Bands visit files in a cycle, on
/// which closing the least recently used would miss every time. Thread-safe.
template <class Handle>
class FilePool {
 public:
  using Open = std::unique_ptr<Handle> (*)(const Location&);

  FilePool(const Checkpoint& checkpoint, Open opener);

  std::shared_ptr<Handle> open(std::size_t index) const;
  /// Whether the file stays open after its use.
  bool keeps(std::size_t index) const;
  const Location& path(std::size_t index) const { return paths_[index]; }

 private:
  std::vector<Location> paths_;
  Open open_;
  mutable std::mutex mutex_;
  mutable std::vector<std::shared_ptr<Handle>> kept_;
  mutable std::size_t room_;
};

}  // namespace shardwright
