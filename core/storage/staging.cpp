#include "storage/staging.hpp"

#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <random>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/text.hpp>

#include "storage/access.hpp"
#include "storage/hash.hpp"
#include "storage/journal.hpp"
#include "storage/marks.hpp"
#include "storage/renames.hpp"
#include "storage/shared_folder.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view run_prefix = "job-";

void make_folders(const fs::path& folder) {
  std::error_code code;
  fs::create_directories(folder, code);
  if (code) throw Error(fmt::format("cannot create {}", folder.string()), {.cause = code.message()});
}

fs::path resolved(const fs::path& target) {
  const fs::path path = fs::weakly_canonical(fs::absolute(target));
  return path.has_filename() ? path : path.parent_path();
}

std::string run_name(std::uint64_t job) {
  return fmt::format("{}{}-{:08x}", run_prefix, to_hex(job), std::random_device()());
}

std::vector<fs::path> runs_in(const fs::path& root) {
  std::vector<fs::path> runs = list_folder(root);
  std::erase_if(runs, [](const fs::path& run) { return !run.filename().native().starts_with(run_prefix); });
  return runs;
}

/// Once the new output has left, the old one may be half deleted.
bool holds_displaced(const fs::path& run) { return fs::exists(run / "old") && fs::exists(run / "files"); }

bool is_still_there(const File& file) {
  struct stat opened {};
  return ::fstat(file.descriptor(), &opened) == 0 && opened.st_ino == stamp_of(file.path()).inode;
}

bool have_same_bytes(const fs::path& a, const fs::path& b) {
  constexpr std::int64_t step = 1 << 20;
  const File one(a, File::Mode::read);
  const File other(b, File::Mode::read);
  const std::int64_t size = one.size();
  bool same = size == other.size();
  for (std::int64_t at = 0; same && at < size; at += step)
    same = one.read_text(at, std::min(step, size - at)) == other.read_text(at, std::min(step, size - at));
  return same;
}

/// Empty if there is no such file. The time of change is no part of it, since moving a file by a link alters that.
std::string version_to_move(const fs::path& file) {
  // A link may lead nowhere, or in a circle.
  if (fs::is_symlink(file)) return "link";
  const Stamp stamp = stamp_of(file);
  return stamp == Stamp{} ? "" : fmt::format("{} {}", stamp.inode, stamp.modified_ns);
}

}  // namespace

fs::path staging_folder(const fs::path& target) {
  constexpr std::size_t longest_name = 200;
  const fs::path path = resolved(target);
  const std::string name = path.filename();
  return path.parent_path() / fmt::format(".{}.partial", name.size() > longest_name ? to_hex(checksum_of(name)) : name);
}

fs::path displaced_output(const fs::path& target) {
  const fs::path root = staging_folder(target);
  if (!fs::is_directory(root) || is_occupied(target)) return {};
  const std::vector<fs::path> runs = runs_in(root);
  const auto run = std::ranges::find_if(runs, holds_displaced);
  return run == runs.end() ? fs::path() : *run / "old";
}

Staging::Staging(DraftOptions options, fs::path target)
    : options_(std::move(options)),
      target_(std::move(target)),
      // Files that are published one by one are staged inside the target, which may be a mount of its own.
      root_(options_.share.empty() ? staging_folder(target_) : target_ / fmt::format(".{}.partial", options_.share)),
      own_(root_ / run_name(options_.job)),
      anchor_(root_.parent_path()) {
  while (!fs::exists(anchor_)) anchor_ = anchor_.parent_path();
  if (fs::is_directory(target_)) options_.allowed = mode_of_folder(target_);
}

// Delegating makes the destructor run if the rest throws.
Staging::Staging(const fs::path& target, DraftOptions options) : Staging(std::move(options), resolved(target)) {
  lock();
  take_over();
  for (const fs::path& below : {own_, folder(), journal()}) make_folder(below, options_.allowed);
  // An earlier run may have had a source that was more open.
  std::error_code fixed;
  if (is_kept_)
    fs::permissions(folder(), ~options_.allowed & (fs::perms::group_all | fs::perms::others_all),
                    fs::perm_options::remove, fixed);
}

Staging::~Staging() {
  try {
    if (!is_kept_) clear();
  } catch (const std::exception&) {
    // The next job for this output clears what is left.
    return;
  }
}

void Staging::lock() {
  if (fs::is_symlink(root_)) throw Error(fmt::format("cannot write in {}", root_.string()), {.cause = "it is a link"});
  make_folders(target_.parent_path());
  if (!options_.share.empty()) make_folder(target_, options_.allowed);
  make_folder(root_, options_.allowed);
  auto file = std::make_unique<File>(root_ / "lock", File::Mode::create);
  // A file system that has no locks fails in another way, and is used without.
  if ((::flock(file->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) || !is_still_there(*file)) {
    throw Error(fmt::format("another job is writing {}", target_.string()),
                {.works = "wait for it, or choose another output"});
  }
  lock_ = std::move(file);
}

void Staging::take_over() {
  const std::string same_job = std::string(run_prefix) + to_hex(options_.job);
  for (const fs::path& run : runs_in(root_)) {
    if (holds_displaced(run) && !is_occupied(target_)) move(run / "old", target_);
    // Publishing removes the journal, after which `files` may hold the old output.
    if (!is_kept_ && run.filename().native().starts_with(same_job) && fs::exists(run / "journal")) {
      move(run, own_);
      is_kept_ = true;
    } else {
      // The run may have died between putting a new output in place and syncing that, and hold the old one.
      if (!fs::exists(run / "journal")) File(root_.parent_path(), File::Mode::folder).sync();
      // A job that still runs must lose the whole folder at once, or it could publish what is left.
      const fs::path doomed = root_ / run_name(0);
      move(run, doomed);
      discard(doomed);
    }
  }
}

void Staging::clear() {
  if (lock_) {
    if (holds_displaced(own_)) move(own_ / "old", target_);
    discard(own_);
    // The lock goes last, or another job could start here while this one is still deleting.
    if (runs_in(root_).empty() && is_still_there(*lock_)) discard(lock_->path());
    lock_.reset();
  }
  std::error_code in_use;
  if (!fs::is_symlink(root_)) fs::remove(root_, in_use);
}

std::string Staging::keep() {
  if (JournalFolder::is_empty(journal())) return {};
  is_kept_ = true;
  return root_;
}

/// A folder's files keep their stamps when it is renamed, and lose them if anyone touches them.
std::string Staging::seal_of(const fs::path& output) const {
  std::string text = to_hex(options_.job);
  for (const fs::path& path :
       options_.share.empty() && fs::is_directory(output) ? all_below(output) : std::vector<fs::path>{}) {
    const Stamp stamp = stamp_of(path);
    text += fmt::format(" {} {} {}", stamp.inode, stamp.size_bytes, stamp.modified_ns);
  }
  return to_hex(checksum_of(text));
}

bool Staging::owns_target() const {
  const std::int64_t size = lock_->size();
  return size == std::ssize(to_hex(0)) && lock_->read_text(0, size) == seal_of(target_);
}

void Staging::start(const Sizes& files, std::int64_t total_bytes) {
  std::map<fs::path, std::int64_t> sizes;
  for (const auto& [name, size_bytes] : files) sizes[folder() / name] = size_bytes;
  for (const fs::path& path : all_below(folder())) {
    struct stat status {};
    // Writing through a link would change some other file.
    const bool is_plain = ::lstat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) && status.st_nlink == 1;
    if (is_plain && sizes.contains(path) && sizes[path] == status.st_size) {
      total_bytes -= std::min<std::int64_t>(status.st_size, status.st_blocks * 512);
    } else if (!S_ISDIR(status.st_mode) || !is_occupied(path)) {
      fs::remove(path);
    }
  }
  std::error_code unknown;
  const fs::space_info space = fs::space(root_, unknown);
  if (!unknown && space.capacity > 0 && space.available < static_cast<std::uintmax_t>(total_bytes)) {
    throw Error(fmt::format("there is not enough free space for {}", target_.string()),
                {.cause = fmt::format("it needs {}, and its file system has {} free", human_bytes(total_bytes),
                                      human_bytes(static_cast<std::int64_t>(space.available))),
                 .works = "another output folder, a smaller --dtype, or `split --only-ranks` on several machines"});
  }
  // New files take their group from their folder, so this cannot wait until they are written.
  if (options_.share.empty() && fs::is_directory(target_)) inherit_access(target_, folder(), fs::perms::owner_all);
  is_kept_ = false;
  for (const auto& [name, size_bytes] : files) {
    const fs::path path = folder() / name;
    (fs::exists(path) ? File(path, File::Mode::write) : File(make_way_for(name, {}), File::Mode::create))
        .reserve(size_bytes);
  }
}

void Staging::make_subfolders(const fs::path& below, const Location& source) const {
  if (below.empty() || fs::is_directory(folder() / below)) return;
  // One at a time, so that a staging folder that has been taken away is not made again.
  make_subfolders(below.parent_path(), source.parent_path());
  make_folder(folder() / below, options_.allowed & mode_of_folder(source));
  if (options_.share.empty() && fs::is_directory(fs::symlink_status(target_ / below)))
    inherit_access(target_ / below, folder() / below, fs::perms::owner_all);
}

fs::path Staging::make_way_for(const std::string& name, const Location& source) const {
  require_inside_folder(name, folder() / "");
  make_subfolders(fs::path(name).parent_path(), source.parent_path());
  fs::remove(folder() / name);
  return folder() / name;
}

std::unique_ptr<WritableFile> Staging::create(const std::string& name, const Location& source) {
  return std::make_unique<File>(make_way_for(name, source), File::Mode::create);
}

void Staging::sync_files() const {
  if (!options_.sync) return;
  const std::vector<fs::path> all = all_below(folder());
  const auto opened = [](const fs::path& path) {
    return File(path, fs::is_directory(path) ? File::Mode::folder : File::Mode::write);
  };
  // Starting all before waiting for any keeps the disk busy.
  for (const fs::path& path : all) opened(path).start_sync();
  for (const fs::path& path : all) opened(path).sync();
  opened(folder()).sync();
}

void Staging::sync_folders(fs::path innermost) const {
  for (; options_.sync; innermost = innermost.parent_path()) {
    File(innermost, File::Mode::folder).sync();
    if (innermost == anchor_) return;
  }
}

void Staging::publish(bool replace) {
  mark_as_written(folder());
  const bool has_old = replace && is_occupied(target_);
  if (has_old) insist_on_sync();
  if (fs::is_directory(target_)) inherit_access(target_, folder());
  sync_files();
  lock_->write(0, bytes_in(seal_of(folder())));
  discard(journal());
  const bool is_exchanged = has_old && exchange(folder(), target_);
  if (has_old && !is_exchanged) move(target_, own_ / "old");
  // This fails if something has taken the place meanwhile.
  if (!is_exchanged) move(folder(), target_);
  try {
    sync_folders(target_.parent_path());
  } catch (...) {
    // An error means that nothing has changed.
    is_kept_ = true;
    is_exchanged ? static_cast<void>(exchange(folder(), target_)) : move(target_, folder());
    is_kept_ = false;
    throw;
  }
}

bool Staging::is_in_target(const std::string& name) const {
  const Stamp before = stamp_of(target_ / name);
  try {
    return fs::is_regular_file(target_ / name) && have_same_bytes(folder() / name, target_ / name);
  } catch (const Error&) {
    // Another machine may have moved it meanwhile.
    if (stamp_of(target_ / name) == before) throw;
    return is_in_target(name);
  }
}

SharedTarget::Versions Staging::versions_of(const std::vector<std::string>& names) const {
  Versions versions;
  for (const std::string& name : names) {
    if (std::string version = version_to_move(target_ / name); !version.empty()) versions[name] = std::move(version);
  }
  return versions;
}

void Staging::set_aside(const Versions& files, const std::string& index) {
  const File staged(folder() / index, File::Mode::read);
  const fs::path aside =
      target_ / (std::string(aside_prefix) + to_hex(checksum_of(staged.read_text(0, staged.size()))));
  for (const auto& [name, version] : files) {
    const fs::path file = target_ / name;
    // Other machines of this job may be doing the same, and may have put new files in the place of some by now.
    const auto is_old = [&file, &before = version] { return version_to_move(file) == before; };
    if (!is_old()) continue;
    try {
      make_folder(aside, mode_of_folder(target_));
      fs::create_directories((aside / name).parent_path());
      if (!move_if_absent(file, aside / name) && is_old()) fs::remove(file);
    } catch (const std::runtime_error&) {
      if (is_old()) throw;
    }
  }
}

void Staging::delete_aside(const std::string& subfolder) {
  const fs::path aside = target_ / subfolder;
  File(target_, File::Mode::folder).sync();
  std::vector<fs::path> old;
  try {
    old = all_below(aside);
  } catch (const Error&) {
    // Another machine is deleting it.
    return;
  }
  discard(aside);
  // The subfolders that only the old checkpoint used are empty now.
  for (const fs::path& path : old) ::rmdir((target_ / path.lexically_relative(aside)).c_str());
}

void Staging::publish_files(const std::vector<std::string>& names, bool replace) {
  if (replace || !folders_set_aside(target_).empty()) insist_on_sync();
  const auto require_same = [&](const std::string& name) {
    if (is_in_target(name)) return;
    throw Error(fmt::format("{} holds another job's files", target_.string()),
                {.cause = fmt::format("its {} differs from this job's", name), .works = "another folder"});
  };
  for (const std::string& name : names) {
    if (!replace && fs::exists(target_ / name)) require_same(name);
  }
  mark_as_written(folder());
  sync_files();
  // Files cannot be taken back, since other machines count on them. So the next run has to know that they are its own.
  lock_->write(0, bytes_in(seal_of(folder())));
  std::set<fs::path> folders;
  for (const std::string& name : names) {
    fs::path below;
    for (const fs::path& step : fs::path(name).parent_path()) {
      below /= step;
      make_folder(target_ / below, mode_of_folder(folder() / below));
    }
    folders.insert((target_ / name).parent_path());
    // The first file settles which of two jobs has the folder.
    if (replace && name != names.front()) {
      move(folder() / name, target_ / name);
    } else if (!move_if_absent(folder() / name, target_ / name)) {
      require_same(name);
    }
    is_kept_ = true;
  }
  for (const fs::path& changed : folders) sync_folders(changed);
  is_kept_ = false;
}

void Staging::publish_as_file(const std::string& name, bool replace) {
  const bool has_old = replace && fs::exists(target_);
  if (has_old) insist_on_sync();
  sync_files();
  if (has_old) {
    inherit_access(target_, folder() / name);
    move(folder() / name, target_);
  } else if (!move_if_absent(folder() / name, target_)) {
    throw Error(fmt::format("{} already exists", target_.string()), {.works = "another name"});
  }
  sync_folders(target_.parent_path());
}

}  // namespace shardwright
