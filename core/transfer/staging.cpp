#include "transfer/staging.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cstdio>
#include <shardwright/error.hpp>

#include "base/text.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

void make_folders(const fs::path& folder) {
  std::error_code code;
  fs::create_directories(folder, code);
  if (code) throw Error(fmt::format("cannot create {}", folder.string()), {.cause = code.message()});
}

void move(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_with_errno("put in place", to);
}

bool is_still_there(const File& file) {
  struct stat opened {};
  struct stat named {};
  return ::fstat(file.descriptor(), &opened) == 0 && ::stat(file.path().c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

}  // namespace

bool is_occupied(const fs::path& path) { return fs::exists(path) && !(fs::is_directory(path) && fs::is_empty(path)); }

Staging::Staging(const fs::path& target, const std::string& share, bool sync) : sync_(sync) {
  target_ = fs::weakly_canonical(fs::absolute(target));
  if (!target_.has_filename()) target_ = target_.parent_path();
  // Files that are published one by one are staged inside the target, which may be a mount of its own.
  root_ = share.empty() ? target_.parent_path() / fmt::format(".{}.partial", target_.filename().string().substr(0, 200))
                        : target_ / fmt::format(".{}.partial", share);
  contents_ = root_ / "new";
  make_folders(root_);
  lock_ = std::make_unique<File>(root_ / "lock", File::Mode::create);
  // A file system that has no locks fails in another way, and is used without.
  if ((::flock(lock_->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) || !is_still_there(*lock_)) {
    throw Error(fmt::format("another job is writing {}", target.string()),
                {.works = "wait for it, or choose another output"});
  }
  // A job that was killed between the two renames of publish() left the old output here.
  if (fs::exists(root_ / "old") && fs::exists(contents_) && !fs::exists(target_)) move(root_ / "old", target_);
  fs::remove_all(root_ / "old");
  fs::remove_all(contents_);
  make_folders(contents_);
}

Staging::~Staging() {
  std::error_code ignored;
  if (fs::exists(root_ / "old", ignored) && !fs::exists(target_, ignored)) {
    fs::rename(root_ / "old", target_, ignored);
    if (ignored) return;
  }
  // The lock goes last, or another job could start here while this one is still deleting.
  for (const char* name : {"new", "old", "lock"}) fs::remove_all(root_ / name, ignored);
  lock_.reset();
  fs::remove(root_, ignored);
}

void Staging::require_space(std::int64_t bytes) const {
  std::error_code unknown;
  const fs::space_info space = fs::space(root_, unknown);
  if (unknown || space.capacity == 0 || space.available >= static_cast<std::uintmax_t>(bytes)) return;
  throw Error(fmt::format("there is not enough free space for {}", target_.string()),
              {.cause = fmt::format("it needs {}, and its file system has {} free", human_bytes(bytes),
                                    human_bytes(static_cast<std::int64_t>(space.available))),
               .works = "another output folder, a smaller --dtype, or --only-ranks on several machines"});
}

void Staging::sync_folder(const fs::path& folder) const {
  if (sync_) File(folder, File::Mode::folder).sync();
}

void Staging::sync_contents() const {
  if (!sync_) return;
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(contents_)) {
    if (!entry.is_directory()) files.push_back(entry.path());
  }
  // Starting all before waiting for any keeps the disk busy.
  for (const fs::path& file : files) File(file, File::Mode::write).start_sync();
  for (const fs::path& file : files) File(file, File::Mode::write).sync();
  for (const auto& entry : fs::recursive_directory_iterator(contents_)) {
    if (entry.is_directory()) sync_folder(entry.path());
  }
  sync_folder(contents_);
}

void Staging::publish(bool replace) {
  sync_contents();
  if (!replace || !is_occupied(target_)) {
    // This fails if something has taken the place meanwhile.
    move(contents_, target_);
  } else if (::renameat2(AT_FDCWD, contents_.c_str(), AT_FDCWD, target_.c_str(), RENAME_EXCHANGE) != 0) {
    // NFS and Lustre cannot exchange.
    move(target_, root_ / "old");
    move(contents_, target_);
  }
  sync_folder(target_.parent_path());
}

void Staging::publish_files(const std::vector<std::string>& names) {
  sync_contents();
  for (const std::string& name : names) {
    make_folders((target_ / name).parent_path());
    move(contents_ / name, target_ / name);
  }
  sync_folder(target_);
}

void Staging::publish_as_file(const std::string& name) {
  sync_contents();
  move(contents_ / name, target_);
  sync_folder(target_.parent_path());
}

}  // namespace shardwright
