// Locations, and the calls that go through them to a volume.
#include <fmt/format.h>

#include <algorithm>
#include <shardwright/error.hpp>
#include <shardwright/registry.hpp>
#include <shardwright/storage.hpp>
#include <shardwright/text.hpp>

#include "base/file.hpp"
#include "storage/connections.hpp"
#include "storage/local.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

/// To the system, a closing slash asks for a folder. No other storage is given one.
fs::path path_for_volume(const Location& place) {
  return place.is_local() || place.path().has_filename() ? place.path() : place.path().parent_path();
}

FileStatus status_at(const Location& place) { return place.volume().status(path_for_volume(place)); }

FileStatus::Kind kind_at(const Location& place, std::error_code& problem) {
  try {
    problem.clear();
    return status_at(place).kind;
  } catch (const fs::filesystem_error& failure) {
    problem = failure.code();
    return FileStatus::Kind::absent;
  }
}

void require_served(const Registry& registry, const std::string& text) {
  const std::string scheme = scheme_of(text);
  if (scheme.empty() || contains(registry.names<Storage>(), scheme)) return;
  throw Error(fmt::format("cannot use {}", text),
              {.cause = fmt::format("no plugin serves the scheme `{}`", scheme),
               .works = "a plain path on this machine; copy the files from or to there with another tool"});
}

}  // namespace

Location::Location(std::string scheme, std::shared_ptr<const Volume> volume, const fs::path& path)
    : scheme_(std::move(scheme)), volume_(std::move(volume)), path_(volume_ ? path.lexically_normal() : path) {}

const Volume& Location::volume() const { return volume_ ? *volume_ : local_volume(); }

Location Location::with_path(const fs::path& path) const { return {scheme_, volume_, path}; }

std::string Location::string() const { return is_local() ? path_.string() : scheme_ + ":/" + path_.string(); }

fs::path Location::lexically_relative(const Location& base) const {
  return scheme_ == base.scheme_ ? path_.lexically_relative(base.path_) : fs::path();
}

Location typed_location(const Registry& registry, const std::string& text, const Location& base) {
  const std::string scheme = scheme_of(text);
  if (scheme.empty()) {
    const fs::path path = typed_path(text, {});
    return path.is_absolute() ? Location(path) : base / path;
  }
  require_served(registry, text);
  const fs::path path = ("/" / fs::path(text.substr(scheme.size() + 1)).relative_path()).lexically_normal();
  std::shared_ptr<const Volume> volume = connection_to(registry.get<Storage>(scheme), path);
  if (!volume) throw Error(fmt::format("the storage `{}` gives no volume for {}", scheme, text));
  // Guards must know a local file by whichever name it is given.
  return volume.get() == &local_volume() ? Location(path) : Location(scheme, std::move(volume), path);
}

void require_writable_scheme(const Registry& registry, const std::string& text) {
  require_served(registry, text);
  const std::string scheme = scheme_of(text);
  if (scheme.empty() || !registry.get<Storage>(scheme).is_read_only()) return;
  throw Error(fmt::format("cannot write {}", text),
              {.cause = fmt::format("{}:// can be read but not written", scheme),
               .works = "an output elsewhere, such as in a local folder; upload it from there with another tool"});
}

bool exists(const Location& place) { return status_at(place).kind != FileStatus::Kind::absent; }

bool exists(const Location& place, std::error_code& problem) {
  return kind_at(place, problem) != FileStatus::Kind::absent;
}

bool is_directory(const Location& place) { return status_at(place).kind == FileStatus::Kind::folder; }

bool is_directory(const Location& place, std::error_code& problem) {
  return kind_at(place, problem) == FileStatus::Kind::folder;
}

bool is_regular_file(const Location& place) { return status_at(place).kind == FileStatus::Kind::file; }

bool is_regular_file(const Location& place, std::error_code& problem) {
  return kind_at(place, problem) == FileStatus::Kind::file;
}

bool is_symlink(const Location& place) { return place.is_local() && fs::is_symlink(place.path()); }

bool is_symlink(const Location& place, std::error_code& problem) {
  return place.is_local() && fs::is_symlink(place.path(), problem);
}

bool lexists(const Location& place) {
  return place.is_local() ? fs::exists(fs::symlink_status(place.path())) : exists(place);
}

std::int64_t file_size(const Location& file) {
  const FileStatus status = status_at(file);
  if (status.kind == FileStatus::Kind::file) return status.size_bytes;
  const std::errc why = status.kind == FileStatus::Kind::absent   ? std::errc::no_such_file_or_directory
                        : status.kind == FileStatus::Kind::folder ? std::errc::is_a_directory
                                                                  : std::errc::not_supported;
  throw fs::filesystem_error("cannot get file size", file.string(), std::make_error_code(why));
}

Location absolute(const Location& place) { return place.is_local() ? Location(fs::absolute(place.path())) : place; }

Location weakly_canonical(const Location& place) {
  return place.with_path(place.is_local() ? fs::weakly_canonical(place.path()) : path_for_volume(place));
}

bool lies_within(const Location& inner, const Location& outer) {
  const fs::path relative = weakly_canonical(absolute(inner)).lexically_relative(weakly_canonical(absolute(outer)));
  return !relative.empty() && *relative.begin() != "..";
}

std::vector<Location> list_folder(const Location& folder) {
  std::vector<std::string> names = folder.volume().list(path_for_volume(folder));
  std::ranges::sort(names, natural_less);
  std::vector<Location> entries;
  entries.reserve(names.size());
  for (const std::string& name : names) entries.push_back(folder / name);
  return entries;
}

FileIdentity identity_of(const Location& file) { return file.volume().identity(path_for_volume(file)); }

std::unique_ptr<ReadableFile> open_file(const Location& file) {
  if (auto opened = file.volume().open(path_for_volume(file))) return opened;
  throw Error("cannot open " + file.string(), {.cause = "its storage gave no file"});
}

std::unique_ptr<OutputDraft> start_draft(const Location& target, const DraftOptions& options) {
  require_no_storage_failure();
  return target.volume().draft(path_for_volume(target), options);
}

std::unique_ptr<WritableFile> open_drafted(const Location& file) {
  return file.volume().open_drafted(path_for_volume(file));
}

}  // namespace shardwright
