// Where a file or a folder is: on this machine, or in a storage such as `s3://` (storage.hpp).
//
// It is used as a std::filesystem::path is, and the functions below as their namesakes there, but without `fs::`:
//
//   if (is_regular_file(folder / "index.json")) index = read_json_file(folder / "index.json");
#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <shardwright/export.hpp>
#include <string>
#include <system_error>
#include <tuple>
#include <vector>

namespace shardwright {

class Registry;
class Volume;

class SHARDWRIGHT_API Location {
 public:
  Location() = default;
  /// On this machine. For text that a user typed, see typed_location().
  template <std::convertible_to<std::filesystem::path> Path>
  Location(const Path& path) : path_(path) {}
  Location(std::string scheme, std::shared_ptr<const Volume> volume, const std::filesystem::path& path);

  bool is_local() const { return !volume_; }
  const Volume& volume() const;
  /// Within its storage: `/bucket/run` for `s3://bucket/run`. Only a local one's means anything to the system.
  const std::filesystem::path& path() const { return path_; }
  /// Another place in the same storage.
  Location with_path(const std::filesystem::path& path) const;
  /// As a user would type it.
  std::string string() const;

  bool empty() const { return path_.empty(); }
  std::filesystem::path filename() const { return path_.filename(); }
  std::filesystem::path stem() const { return path_.stem(); }
  std::filesystem::path extension() const { return path_.extension(); }
  bool has_extension() const { return path_.has_extension(); }
  Location parent_path() const { return with_path(path_.parent_path()); }
  Location lexically_normal() const { return with_path(path_.lexically_normal()); }
  /// Empty if `base` is in another storage.
  std::filesystem::path lexically_relative(const Location& base) const;

  Location operator/(const std::filesystem::path& below) const { return with_path(path_ / below); }
  bool operator==(const Location& other) const { return scheme_ == other.scheme_ && path_ == other.path_; }
  auto operator<=>(const Location& other) const {
    return std::tie(scheme_, path_) <=> std::tie(other.scheme_, other.path_);
  }

 private:
  std::string scheme_;
  std::shared_ptr<const Volume> volume_;
  std::filesystem::path path_;
};

/// A place as a user typed it. `scheme://` is served by the storage of that name, and throws if there is none. A
/// leading
/// `~` is expanded, and a relative path starts at `base`.
SHARDWRIGHT_API Location typed_location(const Registry& registry, const std::string& text, const Location& base = {});

/// Those that take an error code answer false, and do not throw, for a place that may not be examined.
SHARDWRIGHT_API bool exists(const Location& place);
SHARDWRIGHT_API bool exists(const Location& place, std::error_code& problem);
SHARDWRIGHT_API bool is_directory(const Location& place);
SHARDWRIGHT_API bool is_directory(const Location& place, std::error_code& problem);
SHARDWRIGHT_API bool is_regular_file(const Location& place);
SHARDWRIGHT_API bool is_regular_file(const Location& place, std::error_code& problem);
/// Only local files can be links.
SHARDWRIGHT_API bool is_symlink(const Location& place);
SHARDWRIGHT_API bool is_symlink(const Location& place, std::error_code& problem);
/// Whether anything is there, if only a link that leads nowhere.
SHARDWRIGHT_API bool lexists(const Location& place);
SHARDWRIGHT_API std::int64_t file_size(const Location& file);
SHARDWRIGHT_API Location absolute(const Location& place);
SHARDWRIGHT_API Location weakly_canonical(const Location& place);

/// Whether `inner` is `outer` or lies below it, once links are followed.
SHARDWRIGHT_API bool lies_within(const Location& inner, const Location& outer);

}  // namespace shardwright
