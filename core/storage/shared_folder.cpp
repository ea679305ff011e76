#include "storage/shared_folder.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "storage/guard.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

Error another_jobs_files(const Location& target, const std::string& cause) {
  return Error(fmt::format("{} holds another job's files", target.string()),
               {.cause = cause, .works = "another folder, or --force on every machine"});
}

/// Another machine may move the file at any moment, and a link may lead in a circle.
std::optional<std::int64_t> size_if_there(const Location& file) {
  try {
    return file_size(file);
  } catch (const fs::filesystem_error&) {
    return std::nullopt;
  }
}

/// A machine that keeps only its own ranks never sees a whole checkpoint. There it is enough that the same ranks are
/// back, in the same sizes.
bool is_superseded(const Location& aside, const Location& target, const std::vector<std::string>& weights) {
  bool is_whole = true;
  bool has_any = false;
  bool has_all_back = true;
  for (const std::string& name : weights) {
    const auto now = size_if_there(target / name);
    const auto before = size_if_there(aside / name);
    is_whole = is_whole && now;
    has_any = has_any || before;
    has_all_back = has_all_back && (!before || before == now);
  }
  return is_whole || (has_any && has_all_back);
}

/// Returns whether files that are there may be written over.
bool make_room(SharedTarget& shared, const Share& share) {
  const std::vector<std::string>& names = share.names;
  const Location& target = share.target;
  const std::string& index = names.front();
  const bool was_ours = shared.is_in_target(index);
  const auto clash = std::ranges::find_if(
      names, [&](const std::string& name) { return exists(target / name) && !shared.is_in_target(name); });
  if (was_ours && clash == names.end()) return false;
  const Occupant occupant = share.occupant();
  if (occupant.own.empty()) return false;
  const SharedTarget::Versions found = shared.versions_of(occupant.own);
  // Each machine puts the index first. So if it is still not ours, none of the files that were just found is.
  const bool is_ours = shared.is_in_target(index);
  if (is_ours && !was_ours) return share.is_forced;
  if (!is_ours) guard_leftovers(target, occupant);
  guard_replacing_files(
      target, occupant, share.is_forced,
      another_jobs_files(target, clash == names.end() ? fmt::format("it has a checkpoint, but no {}", index)
                                                      : fmt::format("its {} differs from this job's", *clash)));
  if (!is_ours) shared.set_aside(found, index);
  return true;
}

}  // namespace

std::vector<Location> folders_set_aside(const Location& target) {
  std::vector<Location> folders = list_folder(target);
  std::erase_if(folders, [](const Location& path) { return !path.filename().native().starts_with(aside_prefix); });
  return folders;
}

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
  SharedTarget* shared = draft.shared_target();
  if (shared == nullptr) return draft.publish_files(share.names, share.is_forced);
  draft.publish_files(share.names, make_room(*shared, share));
  for (const Location& aside : folders_set_aside(share.target)) {
    if (is_superseded(aside, share.target, share.weights)) {
      shared->delete_aside(aside.filename());
    } else {
      work.note(fmt::format("the checkpoint that was here stays in {} until the last rank arrives", aside.string()));
    }
  }
}

}  // namespace shardwright
