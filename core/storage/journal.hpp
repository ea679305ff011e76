// Which tensors of a staged output are finished, for the run that takes over from a killed one.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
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
    /// The source's checksums that its values rest on, and that had not been judged yet.
    std::vector<std::uint64_t> debts;
    std::vector<std::string> remarks;
  };

  /// By tensor number, what all the processes of earlier runs recorded. Damaged lines are passed over.
  static std::map<std::size_t, Entry> read(const DraftWriter& writer);

  /// Entries are held back until they stand for `batch_bytes` of tensors.
  Journal(DraftWriter& writer, std::int64_t batch_bytes) : writer_(writer), batch_bytes_(batch_bytes) {}

  /// Any thread may call these.
  void add(std::size_t tensor, std::int64_t tensor_bytes, const Entry& entry);
  void flush();

 private:
  DraftWriter& writer_;
  std::int64_t batch_bytes_;
  std::mutex mutex_;
  std::string held_;
  std::int64_t held_bytes_ = 0;
};

/// A journal's lines in a local folder, with a file for each process.
class JournalFolder {
 public:
  static bool is_empty(const std::filesystem::path& folder);

  /// With no folder, it keeps nothing.
  JournalFolder(const std::filesystem::path& folder, std::size_t process);

  /// Any thread may call this.
  void record(std::string_view lines);
  std::string recorded() const;

 private:
  std::optional<File> file_;
  std::atomic<std::int64_t> end_;
};

}  // namespace shardwright
