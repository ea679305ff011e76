#include "storage/renames.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <shardwright/error.hpp>

#include "base/file.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

bool is_unsupported(int code) { return code == EINVAL || code == ENOSYS || code == EOPNOTSUPP || code == EPERM; }

}  // namespace

std::vector<fs::path> all_below(const fs::path& folder) {
  std::vector<fs::path> all;
  for (const fs::path& path : list_folder(folder)) {
    if (fs::is_directory(fs::symlink_status(path))) std::ranges::move(all_below(path), std::back_inserter(all));
    all.push_back(path);
  }
  return all;
}

void discard(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(fs::symlink_status(path, ignored))) {
    fs::permissions(path, fs::perms::owner_all, fs::perm_options::add, ignored);
    try {
      std::ranges::for_each(list_folder(path), discard);
    } catch (const Error&) {
      return;
    }
  }
  fs::remove(path, ignored);
}

void move(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_with_errno("put in place", to);
}

bool move_if_absent(const fs::path& from, const fs::path& to) {
  if (::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0) return true;
  if (is_unsupported(errno) && ::link(from.c_str(), to.c_str()) == 0) {
    ::unlink(from.c_str());
    return true;
  }
  if (errno != EEXIST && !is_unsupported(errno)) fail_with_errno("put in place", to);
  if (fs::exists(fs::symlink_status(to))) return false;
  move(from, to);
  return true;
}

bool exchange(const fs::path& a, const fs::path& b) {
  if (::renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE) == 0) return true;
  if (!is_unsupported(errno)) fail_with_errno("put in place", b);
  return false;
}

}  // namespace shardwright
