// Files opened with O_DIRECT, whose bytes go between the disk and the caller's memory without the page cache.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace shardwright {

/// Keeps a few open, however many are used. One thread at a time calls it.
class DirectFiles {
 public:
  enum class Use : std::uint8_t { read, write };

  struct Opened {
    /// Negative if the file cannot be used directly, for whatever reason. Using it as any other file tells why.
    int descriptor = -1;
    /// What requests must be multiples of, in the file and in memory. At least 4096.
    std::int64_t alignment_bytes = 0;
  };

  /// It takes at most one in `share` of the descriptors that the process may have.
  DirectFiles(Use use, std::size_t share);
  ~DirectFiles();
  DirectFiles(const DirectFiles&) = delete;
  DirectFiles& operator=(const DirectFiles&) = delete;

  /// Valid until the next call.
  Opened open(const std::filesystem::path& path);
  /// Throws for a write that is found to have failed only as its file is closed. So may open().
  void close_all();

 private:
  using Kept = std::map<std::string, Opened>;

  void close(Kept::iterator file);

  Use use_;
  std::size_t room_ = 1;
  Kept kept_;
  Kept::iterator newest_;
};

/// Whether a direct request that ended with this errno shows that the disk has failed or is full. After any other, the
/// same request is made in the ordinary way.
bool is_disk_failure(int code);
/// Whether it shows that no further direct request is worth making.
bool is_refusal(int code);

}  // namespace shardwright
