#include "storage/originals.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>

#include "storage/access.hpp"

namespace shardwright {
namespace fs = std::filesystem;

void Originals::add_watched(const fs::path& file) {
  files_.insert(file);
  if (watched_paths_.insert(file).second) watched_.emplace_back(file, stamp_of(file));
}

std::string Originals::harm_of_writing(const fs::path& target) const {
  for (const fs::path& place : places_) {
    const bool inside = lies_within(target, place);
    const bool around = lies_within(place, target);
    const char* relation = around ? "contains" : "lies inside";
    if (inside || around)
      return fmt::format("it {} the source, {}", inside && around ? "is" : relation, place.string());
  }
  if (!fs::exists(target)) return {};
  for (const fs::path& file : files_) {
    if (lies_within(file, target)) return fmt::format("it contains {}, or what that links to", file.string());
  }
  return {};
}

fs::perms Originals::common_mode() const {
  fs::perms mode = fs::perms::all;
  for (const fs::path& place : places_)
    mode &= mode_of_folder(fs::is_regular_file(place) ? fs::absolute(place).parent_path() : place);
  return mode;
}

std::string Originals::identity() const {
  std::string text;
  for (const auto& [file, stamp] : watched_)
    text += fmt::format("{} {} {} {}\n", stamp.inode, stamp.size_bytes, stamp.modified_ns, stamp.changed_ns);
  return text;
}

Originals Originals::unwatched() const {
  Originals copy = *this;
  copy.watched_.clear();
  copy.watched_paths_.clear();
  return copy;
}

void Originals::require_unchanged() const {
  for (const auto& [file, before] : watched_) {
    const Stamp now = stamp_of(file);
    if (now == before) continue;
    const char* event = now.inode == before.inode ? "written to, or had its links or rights changed" : "replaced";
    throw Error(
        fmt::format("{} changed while it was being read", file.string()),
        {.cause = fmt::format("it was {}, so old and new values could be mixed", now == Stamp{} ? "removed" : event),
         .works = "the same command again, once nothing is writing to the source"});
  }
}

}  // namespace shardwright
