#include "bounds.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "hub_cache.hpp"

namespace shardwright::huggingface {
namespace fs = std::filesystem;
namespace {

/// git-annex and DVC keep a folder's large files in hidden stores, and link to them.
bool is_hidden_target(const fs::path& relative) {
  if (relative.native().starts_with(".git/annex/objects/") || relative.native().starts_with(".dvc/cache/"))
    return false;
  return std::ranges::any_of(relative, [](const fs::path& step) { return step != "." && step.native()[0] == '.'; });
}

}  // namespace

Location spelt_out(const Location& path) { return (absolute(path) / "").lexically_normal().parent_path(); }

bool is_spelt_within(const Location& inner, const Location& outer) {
  const fs::path relative = spelt_out(inner).lexically_relative(spelt_out(outer));
  return !relative.empty() && *relative.begin() != "..";
}

Bounds::Bounds(const Location& folder)
    : spelt_(spelt_out(folder)),
      folder_(folder.is_local() ? fs::canonical(folder.path()) : fs::path()),
      repository_(repository_around(folder_)) {}

std::string Bounds::breach_by(const Location& path) const {
  if (folder_.empty()) return {};
  const fs::path target = fs::canonical(path.path());
  if (is_spelt_within(target, folder_)) {
    const fs::path relative = target.lexically_relative(folder_);
    if (relative == spelt_out(path).lexically_relative(spelt_) || !is_hidden_target(relative)) return {};
    return fmt::format("a link leads from it to {}, which is hidden", target.string());
  }
  if (is_in_repository(path.path(), target)) return {};
  return fmt::format("a link leads from it to {}, outside the model's folder", target.string());
}

bool Bounds::is_in_repository(const fs::path& path, const fs::path& target) const {
  if (repository_.empty()) return false;
  const fs::path blobs = repository_ / "blobs";
  if (target.parent_path() == blobs || is_spelt_within(target, repository_ / "snapshots")) return true;
  // A repository's blob may in turn be a link into the store that all of the cache's repositories share.
  const fs::path store = repository_.parent_path() / "blobs";
  return target.parent_path().parent_path() == store && fs::exists(store / ".huggingface-shared-blobs") &&
         fs::is_symlink(path) && fs::canonical((path.parent_path() / fs::read_symlink(path)).parent_path()) == blobs;
}

}  // namespace shardwright::huggingface
