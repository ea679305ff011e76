// An output appears whole or not at all: it is written beside its place, synced, then renamed.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/file.hpp"

namespace shardwright {

/// A locked, hidden folder to write in. Destroying it removes whatever was not published. If the process is
/// killed instead, the lock goes with it, and the next job for the same output clears the leftovers.
class Staging {
 public:
  /// Jobs with different `share` names may stage for one target at once.
  Staging(const std::filesystem::path& target, const std::string& share, bool sync);
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  /// Where the files go.
  const std::filesystem::path& folder() const { return contents_; }
  void require_space(std::int64_t bytes) const;

  /// Makes the folder the target. An old target is removed only once the new one is in its place.
  void publish(bool replace);
  /// Moves the named files into the target folder, one by one and in order.
  void publish_files(const std::vector<std::string>& names);
  /// Makes one staged file the target.
  void publish_as_file(const std::string& name);

 private:
  void sync_contents() const;
  void sync_folder(const std::filesystem::path& folder) const;

  std::filesystem::path target_;
  std::filesystem::path root_;
  std::filesystem::path contents_;
  bool sync_;
  std::unique_ptr<File> lock_;
};

/// Whether something other than an empty folder is at `path`.
bool is_occupied(const std::filesystem::path& path);

}  // namespace shardwright
