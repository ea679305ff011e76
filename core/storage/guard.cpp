#include "storage/guard.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <shardwright/text.hpp>

#include "settings/settings.hpp"
#include "storage/staging.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::size_t max_losses_listed = 20;

bool is_mount_point(const fs::path& path) {
  struct statx status {};
  return ::statx(AT_FDCWD, path.c_str(), 0, 0, &status) == 0 && (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

[[noreturn]] void refuse_output(const Data& settings, const Location& target, const std::string& cause,
                                const std::string& works) {
  throw Error(fmt::format("cannot write to {}", target.string()),
              {.where = settings["output"]["path"].origin(), .cause = cause, .works = works});
}

std::string listed(std::vector<std::string> names) {
  for (std::string& name : names) name = one_line(name);
  return some_of(names, max_losses_listed);
}

/// Any file in a model's folder may be part of the model, but for an earlier report.
bool is_read_by(const Registry& registry, const Data& settings, const Originals& originals, const fs::path& file) {
  const bool is_report = file.extension() == ".html";
  std::error_code absent;
  for (const fs::path& input : paths_read(settings, Options(registry))) {
    if (fs::equivalent(input, file, absent)) return true;
    if (!is_report && fs::equivalent(input, fs::absolute(file).parent_path(), absent)) return true;
  }
  return !is_report && !originals.harm_of_writing(file).empty();
}

}  // namespace

void guard_sources(const Data& settings, const Originals& originals, const Location& target) {
  if (const std::string harm = originals.harm_of_writing(target); !harm.empty())
    refuse_output(settings, target, harm, "another output");
  if (!target.is_local()) return;
  if (const fs::path staging = staging_folder(target.path()); !originals.harm_of_writing(staging).empty()) {
    refuse_output(settings, target, fmt::format("the source is in {}, which writing clears", staging.string()),
                  "another output");
  }
}

void guard_renaming(const Data& settings, const Location& target) {
  if (target.is_local() && is_mount_point(target.path())) {
    refuse_output(settings, target, "it is a mount point, so nothing can be renamed into its place",
                  "a folder inside it: " + another_output(target, false));
  }
}

void guard_replacing(const Data& settings, const Location& target, const Occupant& occupant, bool is_forced) {
  const bool has_checkpoint = !occupant.own.empty();
  const std::string another = another_output(target, has_checkpoint);
  if (!occupant.others.empty()) {
    const std::string losses = listed(occupant.others);
    const std::string cause =
        has_checkpoint ? fmt::format("it holds more than a checkpoint, and replacing it would delete {}", losses)
                       : fmt::format("it is not one checkpoint, and replacing it would delete {}", losses);
    throw Error(is_forced ? "cannot replace " + target.string() : target.string() + " already exists",
                {.where = settings["output"]["path"].origin(),
                 .cause = cause,
                 .works = has_checkpoint && is_forced ? another + "; or move those out of it" : another});
  }
  if (lies_within(fs::current_path(), target))
    refuse_output(settings, target, "replacing it would delete the current folder", another);
  if (settings.has("job_file") && lies_within(settings.text("job_file"), target))
    refuse_output(settings, target, "replacing it would delete the job file", another);
  if (!is_forced) throw already_exists(target);
}

void guard_replacing_files(const Location& target, const Occupant& occupant, bool is_forced, const Error& unforced) {
  if (!occupant.steps.empty()) {
    throw Error(
        fmt::format("cannot write to {}", target.string()),
        {.cause = fmt::format("it is a training run, with more than one checkpoint: {}", listed(occupant.steps)),
         .works = another_output(target, true)});
  }
  if (!is_forced) throw Error(unforced.headline(), unforced.explanation());
}

void guard_leftovers(const Location& target, const Occupant& occupant) {
  const std::vector<std::string>& weights = occupant.further_weights;
  if (weights.empty()) return;
  throw Error(
      fmt::format("cannot replace {}", target.string()),
      {.cause = fmt::format("it has further weights, which would pass for the new model's: {}", listed(weights)),
       .works = another_output(target, true) + "; or move those out of it"});
}

void guard_file(const Registry& registry, const Data& settings, const Originals& originals, const Data& path) {
  const fs::path file = typed_path(path.as_text(), {});
  if (!fs::exists(fs::symlink_status(file))) return;
  const auto refuse = [&](const std::string& cause, const std::string& works) {
    throw Error(fmt::format("cannot write to {}", file.string()),
                {.where = path.origin(), .cause = cause, .works = works});
  };
  if (!fs::is_regular_file(file))
    refuse(fs::is_directory(file) ? "it is a folder, and no plain file" : "it is no plain file", "the name of a file");
  if (std::error_code absent; fs::equivalent(settings.text("input"), file, absent))
    refuse("it is the input", "another name");
  if (is_read_by(registry, settings, originals, file)) refuse("it is an input of this job", "another name");
  if (!settings["output"].flag("force")) refuse("it already exists", "--force to replace it, or another name");
}

std::string another_output(const Location& target, bool holds_checkpoint) {
  const bool is_inside = !holds_checkpoint && is_directory(target);
  const Location stem = is_inside ? target / "model" : weakly_canonical(target);
  Location name = stem;
  for (int number = 2; lexists(name); ++number)
    name = stem.with_path(fmt::format("{}-{}", stem.path().string(), number));
  return "another output, such as " + name.string();
}

bool is_occupied(const Location& place) {
  return exists(place) && !(is_directory(place) && list_folder(place).empty());
}

bool was_written_as(const Location& file, const std::string& name) {
  return file.volume().was_written_as(file.path(), name);
}

Error already_exists(const Location& path) {
  return Error(fmt::format("{} already exists", path.string()),
               {.works = "--force replaces it, once the new one is complete"});
}

}  // namespace shardwright
