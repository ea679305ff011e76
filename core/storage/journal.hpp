// Which tensors of a staged output are finished, for the run that takes over from a killed one.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "base/file.hpp"

namespace shardwright {

/// It is never synced, and may be ahead of the files. So an entry counts only if the bytes still have its checksums.
class Journal {
 public:
  struct Entry {
    /// One for each distinct region among the tensor's pieces.
    std::vector<std::uint64_t> checksums;
    std::vector<std::string> remarks;
  };

  /// By tensor number, what all the processes of earlier runs recorded in `folder`. Damaged lines are passed over.
  static std::map<std::size_t, Entry> read(const std::filesystem::path& folder);
  static bool is_empty(const std::filesystem::path& folder);

  /// Entries are held back until they stand for `batch_bytes` of tensors.
  Journal(const std::filesystem::path& folder, std::size_t process, std::int64_t batch_bytes);

  /// Any thread may call these.
  void add(std::size_t tensor, std::int64_t tensor_bytes, const Entry& entry);
  void flush();

 private:
  File file_;
  std::int64_t batch_bytes_;
  std::mutex mutex_;
  std::int64_t end_;
  std::string held_;
  std::int64_t held_bytes_ = 0;
};

}  // namespace shardwright
