#include "storage/shared_folder.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <shardwright/text.hpp>

#include "storage/access.hpp"
#include "storage/guard.hpp"
#include "storage/hash.hpp"
#include "storage/renames.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

Error another_jobs_files(const fs::path& target, const std::string& cause) {
  return Error(fmt::format("{} holds another job's files", target.string()),
               {.cause = cause, .works = "another folder, or --force on every machine"});
}

/// Other machines of this job may be doing the same, and may have put new files in the place of some by now.
void set_aside(const fs::path& target, const std::map<std::string, Stamp>& found, const fs::path& aside) {
  for (const auto& [name, stamp] : found) {
    const fs::path file = target / name;
    const auto is_old = [&file, &before = stamp] {
      if (fs::is_symlink(file)) return true;
      const Stamp now = stamp_of(file);
      return now != Stamp{} && now.inode == before.inode && now.modified_ns == before.modified_ns;
    };
    if (!is_old()) continue;
    try {
      make_folder(aside, mode_of_folder(target));
      fs::create_directories((aside / name).parent_path());
      if (!move_if_absent(file, aside / name) && is_old()) fs::remove(file);
    } catch (const std::runtime_error&) {
      if (is_old()) throw;
    }
  }
}

std::vector<fs::path> folders_set_aside(const fs::path& target) {
  std::vector<fs::path> folders = list_folder(target);
  std::erase_if(folders, [](const fs::path& path) { return !path.filename().native().starts_with(aside_prefix); });
  return folders;
}

/// A machine that keeps only its own ranks never sees a whole checkpoint. There it is enough that the same ranks are
/// back, in the same sizes.
bool is_superseded(const fs::path& aside, const fs::path& target, const std::vector<std::string>& weights) {
  bool is_whole = true;
  bool has_any = false;
  bool has_all_back = true;
  for (const std::string& name : weights) {
    const Stamp now = stamp_of(target / name);
    const Stamp before = stamp_of(aside / name);
    is_whole = is_whole && now != Stamp{};
    has_any = has_any || before != Stamp{};
    has_all_back = has_all_back && (before == Stamp{} || before.size_bytes == now.size_bytes);
  }
  return is_whole || (has_any && has_all_back);
}

void delete_aside(const fs::path& aside, const fs::path& target) {
  File(target, File::Mode::folder).sync();
  std::vector<fs::path> old;
  try {
    old = all_below(aside);
  } catch (const Error&) {
    // Another machine is deleting it.
    return;
  }
  discard(aside);
  // The subfolders that only the old checkpoint used are empty now.
  for (const fs::path& path : old) ::rmdir((target / path.lexically_relative(aside)).c_str());
}

/// Returns whether files that are there may be written over.
bool make_room(const Staging& staging, const Share& share) {
  const std::vector<std::string>& names = share.names;
  const fs::path& target = staging.target();
  const std::string& index = names.front();
  const bool was_ours = staging.is_in_target(index);
  const auto clash = std::ranges::find_if(
      names, [&](const std::string& name) { return fs::exists(target / name) && !staging.is_in_target(name); });
  if (was_ours && clash == names.end()) return false;
  const Occupant occupant = share.occupant();
  if (occupant.own.empty()) return false;
  std::map<std::string, Stamp> found;
  // A link may lead nowhere, or in a circle.
  for (const std::string& name : occupant.own)
    found[name] = fs::is_symlink(target / name) ? Stamp{} : stamp_of(target / name);
  // Each machine puts the index first. So if it is still not ours, none of the files that were just found is.
  const bool is_ours = staging.is_in_target(index);
  if (is_ours && !was_ours) return share.is_forced;
  if (!is_ours) guard_leftovers(target, occupant);
  guard_replacing_files(
      target, occupant, share.is_forced,
      another_jobs_files(target, clash == names.end() ? fmt::format("it has a checkpoint, but no {}", index)
                                                      : fmt::format("its {} differs from this job's", *clash)));
  if (!is_ours) {
    const fs::path staged = staging.folder() / index;
    const std::uint64_t job = checksum_of(read_bytes(staged, 0, file_size(Location(staged))));
    set_aside(target, found, target / (std::string(aside_prefix) + to_hex(job)));
  }
  return true;
}

}  // namespace

bool must_be_filled_in_place(const Location& place) {
  if (!place.is_local()) return false;
  const fs::path& target = place.path();
  struct stat status {};
  if (::stat(target.c_str(), &status) != 0 || !S_ISDIR(status.st_mode)) return false;
  if (fs::exists(target / fmt::format(".{}.partial", all_ranks))) return true;
  return !is_occupied(target) &&
         (fs::equivalent(target, ".") || status.st_uid != ::geteuid() || ::access((target / "..").c_str(), W_OK) != 0);
}

void publish_share(OutputDraft& draft, const Share& share, Work& work) {
  auto* local = dynamic_cast<Staging*>(&draft);
  if (local == nullptr) return draft.publish_files(share.names, share.is_forced);
  Staging& staging = *local;
  const fs::path& target = staging.target();
  const bool replaces = make_room(staging, share);
  if (replaces || !folders_set_aside(target).empty()) staging.insist_on_sync();
  staging.publish_files(share.names, replaces);
  for (const fs::path& aside : folders_set_aside(target)) {
    if (is_superseded(aside, target, share.weights)) {
      delete_aside(aside, target);
    } else {
      work.note(fmt::format("the checkpoint that was here stays in {} until the last rank arrives", aside.string()));
    }
  }
}

}  // namespace shardwright
