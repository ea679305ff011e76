#include "storage/reading.hpp"

#include <fmt/format.h>

#include <climits>
#include <shardwright/error.hpp>

#include "base/text.hpp"

namespace shardwright {

std::string read_bytes(const Location& path, std::int64_t offset, std::int64_t size) {
  const auto file = open_file(path);
  if (offset < 0 || size < 0 || size > file->size() - offset) {
    throw Error(fmt::format("cannot read {}", path.string()),
                {.cause = fmt::format("it is cut off (truncated) or damaged: it has {} bytes, and {} are wanted at {}",
                                      with_commas(file->size()), with_commas(size), with_commas(offset)),
                 .works = "download or copy it again"});
  }
  std::string bytes = file->read_text(offset, size);
  if (offset == 0) refuse_lfs_pointer(path, bytes);
  return bytes;
}

void refuse_lfs_pointer(const Location& path, std::string_view start) {
  if (!start.starts_with("version https://git-lfs")) return;
  throw Error(fmt::format("cannot read {}", path.string()),
              {.cause = "it is a Git LFS pointer, not the file that it points to",
               .works = "run `git lfs pull` in its repository"});
}

void require_inside_folder(const std::string& name, const Location& listed_in) {
  const std::vector<std::string> steps = split(name.size() < PATH_MAX ? name : "", '/');
  const auto refuse = [&](const std::string& cause) {
    throw Error(fmt::format("the file name {} could lead out of the checkpoint's folder",
                            Data(name.substr(0, PATH_MAX)).json()),
                {.where = listed_in.string(), .cause = cause});
  };
  if (contains(steps, "") || contains(steps, "..") || contains(steps, ".") || contains(name, '\0')) refuse("");
  Location folder = listed_in.parent_path();
  for (std::size_t i = 0; i + 1 < steps.size(); ++i) {
    std::error_code absent;
    folder = folder / steps[i];
    if (is_symlink(folder, absent)) refuse(fmt::format("{} is a link", folder.string()));
    if (absent) return;
  }
}

}  // namespace shardwright
