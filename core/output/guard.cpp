#include "output/guard.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include "transfer/staging.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

bool is_mount_point(const fs::path& path) {
  struct statx status {};
  return ::statx(AT_FDCWD, path.c_str(), 0, 0, &status) == 0 && (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

}  // namespace

void guard_output(const Context& context, const fs::path& target, bool is_shared) {
  const Data& options = context.settings["output"];
  const auto refuse_for = [&](const std::string& cause) {
    if (cause.empty()) return;
    throw Error(fmt::format("cannot write to {}", target.string()),
                {.where = options["path"].origin(), .cause = cause, .works = "another output"});
  };
  refuse_for(context.originals.harm_of_writing(target));
  if (!context.originals.harm_of_writing(staging_folder(target)).empty())
    refuse_for(fmt::format("the source is in {}, which writing clears", staging_folder(target).string()));
  if (is_shared) return;
  if (is_mount_point(target)) {
    throw Error(fmt::format("cannot write to {}", target.string()),
                {.where = options["path"].origin(),
                 .cause = "it is a mount point, so nothing can be renamed into its place",
                 .works = fmt::format("a folder inside it, such as {}", (target / "model").string())});
  }
  if (!is_occupied(target)) return;
  if (lies_within(fs::current_path(), target)) refuse_for("replacing it would delete the current folder");
  if (context.settings.has("job_file") && lies_within(context.settings.text("job_file"), target))
    refuse_for("replacing it would delete the job file");
}

Error already_exists(const fs::path& path) {
  return Error(fmt::format("{} already exists", path.string()),
               {.works = "--force replaces it, once the new one is complete"});
}

}  // namespace shardwright
