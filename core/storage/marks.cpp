#include "storage/marks.hpp"

#include <sys/xattr.h>

#include "storage/access.hpp"
#include "storage/hash.hpp"
#include "storage/renames.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr const char* written_attribute = "user.shardwright";

/// It is of the name, so that an output which was renamed to keep it, or moved into a subfolder, does not pass.
std::string mark_for(const std::string& name) { return to_hex(checksum_of(name)); }

}  // namespace

void mark_as_written(const fs::path& folder) {
  for (const fs::path& path : all_below(folder)) {
    if (fs::is_directory(path)) continue;
    const std::string mark = mark_for(path.lexically_relative(folder));
    if (::lsetxattr(path.c_str(), written_attribute, mark.data(), mark.size(), 0) != 0) return;
  }
}

bool has_mark(const fs::path& file, const std::string& name) {
  const std::string wanted = mark_for(name);
  std::string mark(wanted.size(), '\0');
  return ::lgetxattr(file.c_str(), written_attribute, mark.data(), mark.size()) > 0 && mark == wanted;
}

}  // namespace shardwright
