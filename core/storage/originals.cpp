#include "storage/originals.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/finder.hpp>
#include <utility>

#include "storage/access.hpp"
#include "storage/hash.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

// Plugins parse files too, and have no Originals to tell.
thread_local Originals* originals_of_thread = nullptr;

void require_still(const Location& file, const FileIdentity& before) {
  const FileIdentity now = identity_of(file);
  if (now == before) return;
  const char* event = now.file == before.file ? "written to, or had its links or rights changed" : "replaced";
  throw Error(
      fmt::format("{} changed while it was being read", file.string()),
      {.cause = fmt::format("it was {}, so old and new values could be mixed", now.version.empty() ? "removed" : event),
       .works = "the same command again, once nothing is writing to the source"});
}

}  // namespace

std::string harm_to(const Location& source, const Location& target) {
  const bool inside = lies_within(target, source);
  const bool around = lies_within(source, target);
  if (!inside && !around) return {};
  const char* relation = around ? "contains" : "lies inside";
  return fmt::format("it {} the source, {}", inside && around ? "is" : relation, source.string());
}

void Originals::add_watched(const Location& file, std::optional<Weights> weights) {
  files_.insert(file);
  if (watched_paths_.insert(file).second) watched_.push_back({file, identity_of(file), std::move(weights)});
}

Originals::Parsing::Parsing(Originals& originals) : outer_(std::exchange(originals_of_thread, &originals)) {}
Originals::Parsing::~Parsing() { originals_of_thread = outer_; }

std::string Originals::Parsing::through(const Location& file, const std::function<std::string()>& read) {
  Originals* const originals = originals_of_thread;
  if (originals == nullptr || !originals->files_.contains(file) || originals->watched_paths_.contains(file))
    return read();
  FileIdentity seen = identity_of(file);
  std::string text = read();
  originals->watched_paths_.insert(file);
  originals->watched_.push_back({file, std::move(seen), std::nullopt, to_hex(checksum_of(text))});
  return text;
}

std::string Originals::harm_of_writing(const Location& target) const {
  for (const Location& place : places_) {
    if (std::string harm = harm_to(place, target); !harm.empty()) return harm;
  }
  if (!exists(target)) return {};
  for (const Location& file : files_) {
    if (lies_within(file, target)) return fmt::format("it contains {}, or what that links to", file.string());
  }
  return {};
}

fs::perms Originals::common_mode() const {
  fs::perms mode = fs::perms::all;
  for (const Location& place : places_)
    mode &= mode_of_folder(is_regular_file(place) ? absolute(place).parent_path() : place);
  return mode;
}

std::string Originals::identity() const {
  std::string text;
  for (const Watched& one : watched_)
    text += fmt::format("{} {} {}\n", one.seen.file, one.seen.version, one.weights ? one.weights->role : "");
  return text;
}

Originals Originals::unwatched() const {
  Originals copy = *this;
  copy.watched_.clear();
  copy.watched_paths_.clear();
  return copy;
}

void Originals::require_unchanged() const {
  for (const Watched& one : watched_) require_still(one.file, one.seen);
}

void Originals::require_unchanged_here() const {
  for (const Watched& one : watched_) {
    if (one.file.is_local()) require_still(one.file, one.seen);
  }
}

}  // namespace shardwright
