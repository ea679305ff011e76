#include "job/guard.hpp"

#include <fmt/format.h>

#include "transfer/staging.hpp"

namespace shardwright {
namespace fs = std::filesystem;

void guard_output(const Context& context, const fs::path& target) {
  const Data& options = context.settings["output"];
  const auto refuse_for = [&](const std::string& cause) {
    if (cause.empty()) return;
    throw Error(fmt::format("cannot write to {}", target.string()),
                {.where = options["path"].origin(), .cause = cause, .works = "another output"});
  };
  refuse_for(context.originals.harm_of_writing(target));
  if (!context.originals.harm_of_writing(staging_folder(target)).empty())
    refuse_for(fmt::format("the source is in {}, which writing clears", staging_folder(target).string()));
  if (!is_occupied(target) || options.has("only_ranks")) return;
  if (lies_within(fs::current_path(), target)) refuse_for("replacing it would delete the current folder");
  if (context.settings.has("job_file") && lies_within(context.settings.text("job_file"), target))
    refuse_for("replacing it would delete the job file");
}

Error already_exists(const fs::path& path) {
  return Error(fmt::format("{} already exists", path.string()),
               {.works = "--force replaces it, once the new one is complete"});
}

}  // namespace shardwright
