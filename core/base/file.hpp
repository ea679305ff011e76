// Files, with errors that name them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <shardwright/files.hpp>
#include <shardwright/storage.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// An open descriptor. Reads and writes are positioned, so threads may share one.
class File final : public ReadableFile, public WritableFile {
 public:
  enum class Mode : std::uint8_t { read, write, create, folder };

  File(std::filesystem::path path, Mode mode);
  ~File() override;
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  std::int64_t size() const override;

  void read_ranges(std::span<const ByteRange> ranges) const override;
  void write(std::int64_t offset, std::span<const std::byte> bytes) override;

  /// Sets the size and, where the file system can, claims the space: that makes writing much faster.
  void reserve(std::int64_t size) const;
  /// Starts writing to disk without waiting for it.
  void start_sync() override;
  void sync() override;
  /// Throws for a write that a network file system finds to have failed only as the file is closed.
  void flush() override;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

/// Tells a file from one that has replaced it, and from itself after a write. All zeros if there is no file.
struct Stamp {
  std::uint64_t inode = 0;
  std::uint64_t size_bytes = 0;
  std::int64_t modified_ns = 0;
  /// No program can set this one back, as `cp -p` and `rsync -t` do the other. A rename moves it too.
  std::int64_t changed_ns = 0;

  bool operator==(const Stamp&) const = default;
};
Stamp stamp_of(const std::filesystem::path& path);

/// Throws for the failure that errno holds.
[[noreturn]] void fail_with_errno(std::string_view action, const std::filesystem::path& path);

/// In no order.
std::vector<std::string> names_in_folder(const std::filesystem::path& folder);

/// Such as `s3` in s3://bucket; empty if there is none.
std::string scheme_of(const std::string& text);

inline std::span<const std::byte> bytes_in(std::string_view text) { return std::as_bytes(std::span(text)); }

}  // namespace shardwright
