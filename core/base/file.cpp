#include "base/file.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <iconv.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <memory>
#include <shardwright/error.hpp>
#include <system_error>

#include "base/text.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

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

std::string from_utf16(std::string text, const char* encoding, const fs::path& path) {
  // Two bytes become three at most. Memory that is never reached costs nothing.
  std::size_t to_left = text.size() / 2 * 3;
  const auto out = std::make_unique_for_overwrite<char[]>(to_left);
  char* from = text.data();
  char* to = out.get();
  std::size_t from_left = text.size();
  iconv_t converter = iconv_open("UTF-8", encoding);
  const bool opened = reinterpret_cast<std::intptr_t>(converter) != -1;
  if (opened) {
    iconv(converter, &from, &from_left, &to, &to_left);
    iconv_close(converter);
  }
  if (from_left > 0) {
    throw Error(fmt::format("cannot read {}", path.string()),
                {.cause = "it looks like UTF-16, but does not decode", .works = "save it as UTF-8"});
  }
  std::string().swap(text);
  return {out.get(), to};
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

File::File(fs::path path, Mode mode)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags_for(mode) | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_with_errno(mode == Mode::create ? "create" : "open", path_);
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

void File::read(std::int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t got = ::pread(descriptor_, out.data(), out.size(), offset);
    if (got < 0 && errno == EINTR) continue;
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

std::string File::read_text(std::int64_t offset, std::int64_t size) const {
  std::string text(static_cast<std::size_t>(size), '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void File::write(std::int64_t offset, std::span<const std::byte> bytes) const {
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

void File::start_sync() const {
  // Only a hint. A failure to write shows in sync().
  ::sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
}

void File::sync() const {
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  while (::fsync(descriptor_) != 0 && errno != EINVAL) {
    if (errno != EINTR) fail_with_errno("sync", path_);
  }
}

void File::flush() const {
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

std::string read_bytes(const fs::path& path, std::int64_t offset, std::int64_t size) {
  const File file(path, File::Mode::read);
  if (offset < 0 || size < 0 || size > file.size() - offset) {
    throw Error(fmt::format("cannot read {}", path.string()),
                {.cause = fmt::format("it is cut off (truncated) or damaged: it has {} bytes, and {} are wanted at {}",
                                      with_commas(file.size()), with_commas(size), with_commas(offset)),
                 .works = "download or copy it again"});
  }
  std::string bytes = file.read_text(offset, size);
  if (offset == 0) refuse_lfs_pointer(path, bytes);
  return bytes;
}

std::string read_text_file(const fs::path& path, std::int64_t max_bytes) {
  const File file(path, File::Mode::read);
  if (file.size() > max_bytes) {
    throw Error(
        fmt::format("{} is too large", path.string()),
        {.cause = fmt::format("it has {}, and the limit is {}", human_bytes(file.size()), human_bytes(max_bytes))});
  }
  std::string text = file.read_text(0, file.size());
  refuse_lfs_pointer(path, text);
  if (text.size() >= 2) {
    const bool little = text.starts_with("\xFF\xFE") || (text[0] != 0 && text[1] == 0);
    const bool big = text.starts_with("\xFE\xFF") || (text[0] == 0 && text[1] != 0);
    if (little || big) text = from_utf16(std::move(text), little ? "UTF-16LE" : "UTF-16BE", path);
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

void refuse_lfs_pointer(const fs::path& path, std::string_view start) {
  if (!start.starts_with("version https://git-lfs")) return;
  throw Error(fmt::format("cannot read {}", path.string()),
              {.cause = "it is a Git LFS pointer, not the file that it points to",
               .works = "run `git lfs pull` in its repository"});
}

void require_inside_folder(const std::string& name, const fs::path& listed_in) {
  const std::vector<std::string> steps = split(name.size() < PATH_MAX ? name : "", '/');
  const auto refuse = [&](const std::string& cause) {
    throw Error(fmt::format("the file name {} could lead out of the checkpoint's folder",
                            Data(name.substr(0, PATH_MAX)).json()),
                {.where = listed_in.string(), .cause = cause});
  };
  if (contains(steps, "") || contains(steps, "..") || contains(steps, ".") || contains(name, '\0')) refuse("");
  fs::path folder = listed_in.parent_path();
  for (std::size_t i = 0; i + 1 < steps.size(); ++i) {
    std::error_code absent;
    if (fs::is_symlink(folder /= steps[i], absent)) refuse(fmt::format("{} is a link", folder.string()));
    if (absent) return;
  }
}

std::vector<fs::path> list_folder(const fs::path& folder) {
  // libstdc++'s directory_iterator ends the program if memory runs out.
  const std::unique_ptr<DIR, decltype([](DIR* open) { ::closedir(open); })> listing(::opendir(folder.c_str()));
  if (!listing) fail_with_errno("list", folder);
  std::vector<fs::path> entries;
  for (errno = 0; const dirent* entry = ::readdir(listing.get()); errno = 0) {
    if (const std::string_view name = entry->d_name; name != "." && name != "..") entries.push_back(folder / name);
  }
  if (errno != 0) fail_with_errno("list", folder);
  std::ranges::sort(entries, [](const fs::path& a, const fs::path& b) { return natural_less(a.native(), b.native()); });
  return entries;
}

bool lies_within(const fs::path& inner, const fs::path& outer) {
  const fs::path relative =
      fs::weakly_canonical(fs::absolute(inner)).lexically_relative(fs::weakly_canonical(fs::absolute(outer)));
  return !relative.empty() && *relative.begin() != "..";
}

fs::path typed_path(const std::string& text, const fs::path& base) {
  const char* home = std::getenv("HOME");
  if (home != nullptr && (text == "~" || text.starts_with("~/"))) return home + text.substr(1);
  return base / text;
}

}  // namespace shardwright
