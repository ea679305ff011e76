#include "storage/access.hpp"

#include <fmt/format.h>
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <shardwright/error.hpp>

#include "base/file.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

struct stat status_of(const fs::path& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) fail_with_errno("examine", path);
  return status;
}

bool favours_group(mode_t mode) { return (mode & S_ISGID) != 0 || (mode & S_IRWXG) >> 3 != (mode & S_IRWXO); }

/// With such a list, the mode's group bits are only its mask. So the mode alone could open the folder to its group.
void copy_access_lists(const fs::path& from, const fs::path& to) {
  std::string list(XATTR_SIZE_MAX, '\0');
  for (const char* name : {"system.posix_acl_access", "system.posix_acl_default"}) {
    const ssize_t size = ::getxattr(from.c_str(), name, list.data(), list.size());
    if (size <= 0) {
      ::removexattr(to.c_str(), name);
    } else if (::setxattr(to.c_str(), name, list.data(), static_cast<std::size_t>(size), 0) != 0) {
      fail_with_errno("keep the access list of", from);
    }
  }
}

}  // namespace

void make_folder(const fs::path& folder, fs::perms allowed) {
  if (::mkdir(folder.c_str(), static_cast<mode_t>((allowed & fs::perms::all) | fs::perms::owner_all)) == 0) return;
  const int code = errno;
  if (std::error_code unknown; fs::is_directory(folder, unknown)) return;
  errno = code;
  fail_with_errno("create", folder);
}

fs::perms mode_of_folder(const Location& folder) {
  if (!folder.is_local()) return fs::perms::all;
  std::error_code absent;
  const fs::file_status status = fs::status(folder.path(), absent);
  return fs::is_directory(status) ? status.permissions() : fs::perms::all;
}

void inherit_access(const fs::path& old, const fs::path& successor, fs::perms added) {
  const struct stat before = status_of(old);
  const struct stat now = status_of(successor);
  if (now.st_gid != before.st_gid && ::chown(successor.c_str(), now.st_uid, before.st_gid) != 0 &&
      favours_group(before.st_mode)) {
    throw Error(
        fmt::format("cannot replace {}", old.string()),
        {.cause = fmt::format("you may not give the new one its group, {}", before.st_gid), .works = "another output"});
  }
  copy_access_lists(old, successor);
  // A file system with one mode for all may refuse even a change to that mode.
  const mode_t mode =
      (before.st_mode & (S_ISDIR(before.st_mode) ? ALLPERMS : ACCESSPERMS)) | static_cast<mode_t>(added);
  if ((status_of(successor).st_mode & ALLPERMS) != mode && ::chmod(successor.c_str(), mode) != 0)
    fail_with_errno("keep the mode of", old);
  // Only root can give a file away.
  if (added == fs::perms::none && now.st_uid != before.st_uid) {
    [[maybe_unused]] const int ignored = ::chown(successor.c_str(), before.st_uid, static_cast<gid_t>(-1));
  }
}

}  // namespace shardwright
