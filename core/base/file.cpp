#include "base/file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <shardwright/error.hpp>
#include <system_error>

namespace shardwright {
namespace fs = std::filesystem;
namespace {

/// Reads that start below this are mostly of headers, after which a job may read no further, or not through the cache.
constexpr std::int64_t header_zone_bytes = 128 << 10;

int flags_for(File::Mode mode) {
  switch (mode) {
    // Without O_NONBLOCK, a FIFO in place of a file would hang.
    case File::Mode::read:
      return O_RDONLY | O_NONBLOCK;
    case File::Mode::write:
      return O_WRONLY;
    case File::Mode::create:
      return O_RDWR | O_CREAT | O_NOFOLLOW;
    case File::Mode::folder:
      return O_RDONLY | O_DIRECTORY;
  }
  return 0;
}

}  // namespace

void fail_with_errno(std::string_view action, const fs::path& path) {
  const int code = errno;
  std::error_code ignored;
  const bool dangling = code == ENOENT && fs::is_symlink(path, ignored);
  throw Error(
      fmt::format("cannot {} {}", action, path.string()),
      {.cause = dangling ? "it is a link to a file that does not exist" : std::generic_category().message(code)});
}

ReadableFile::~ReadableFile() = default;

void ReadableFile::read(std::int64_t offset_bytes, std::span<std::byte> out) const {
  read_ranges(std::array{ByteRange{offset_bytes, out}});
}

std::string ReadableFile::read_text(std::int64_t offset_bytes, std::int64_t size_bytes) const {
  std::string text(static_cast<std::size_t>(size_bytes), '\0');
  read(offset_bytes, std::as_writable_bytes(std::span(text)));
  return text;
}

WritableFile::~WritableFile() = default;
void WritableFile::flush() {}
void WritableFile::start_sync() {}
void WritableFile::sync() {}

File::File(fs::path path, Mode mode)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags_for(mode) | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_with_errno(mode == Mode::create ? "create" : "open", path_);
  // Doubles how far the kernel reads ahead, which two threads need to keep a disk busy.
  if (mode == Mode::read) ::posix_fadvise(descriptor_, 0, 0, POSIX_FADV_SEQUENTIAL);
}

File::~File() { ::close(descriptor_); }

std::int64_t File::size() const {
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0) fail_with_errno("examine", path_);
  if (!S_ISREG(status.st_mode)) {
    throw Error(fmt::format("cannot read {}", path_.string()),
                {.cause = S_ISDIR(status.st_mode) ? "it is a folder, not a file" : "it is not a regular file"});
  }
  return status.st_size;
}

void File::read_ranges(std::span<const ByteRange> ranges) const {
  const bool is_header = ranges.size() == 1 && ranges.front().offset_bytes < header_zone_bytes;
  if (is_header) ::posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
  for (auto [offset, out] : ranges) {
    while (!out.empty()) {
      const ssize_t got = ::pread(descriptor_, out.data(), out.size(), offset);
      if (got < 0 && errno == EINTR) continue;
      // No Error, since code that passes over a file that it cannot parse must not pass over a failing disk.
      if (got < 0 && errno != EISDIR)
        throw fs::filesystem_error("cannot read", path_, {errno, std::generic_category()});
      if (got < 0) fail_with_errno("read", path_);
      if (got == 0) {
        throw Error(
            fmt::format("cannot read {}", path_.string()),
            {.cause = fmt::format("it ends before byte {}: it was cut off, or changed while being read", offset)});
      }
      out = out.subspan(static_cast<std::size_t>(got));
      offset += got;
    }
  }
  if (is_header) ::posix_fadvise(descriptor_, 0, 0, POSIX_FADV_SEQUENTIAL);
}

void File::write(std::int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t put = ::pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (put < 0 && errno == EINTR) continue;
    if (put == 0) errno = ENOSPC;
    if (put <= 0) fail_with_errno("write", path_);
    bytes = bytes.subspan(static_cast<std::size_t>(put));
    offset += put;
  }
}

void File::reserve(std::int64_t size) const {
  if (size == 0 || ::fallocate(descriptor_, 0, 0, size) == 0) return;
  const bool unsupported = errno == EOPNOTSUPP || errno == ENOSYS || errno == EINVAL || errno == EINTR;
  if (!unsupported || ::ftruncate(descriptor_, size) != 0) fail_with_errno("make room for", path_);
}

void File::start_sync() {
  // Only a hint. A failure to write shows in sync().
  ::sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
}

void File::sync() {
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  while (::fsync(descriptor_) != 0 && errno != EINVAL) {
    if (errno != EINTR) fail_with_errno("sync", path_);
  }
}

void File::flush() {
  const int copy = ::fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);
  if (copy < 0 || ::close(copy) != 0) fail_with_errno("write", path_);
}

Stamp stamp_of(const fs::path& path) {
  struct statx status {};
  // NFS would otherwise answer from its cache.
  if (::statx(AT_FDCWD, path.c_str(), AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &status) != 0) {
    if (errno == ENOENT || errno == ENOTDIR) return {};
    fail_with_errno("examine", path);
  }
  const auto nanoseconds = [](statx_timestamp time) {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
  };
  return {status.stx_ino, status.stx_size, nanoseconds(status.stx_mtime), nanoseconds(status.stx_ctime)};
}

}  // namespace shardwright
