#include "output/single_files.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "transfer/staging.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

std::vector<fs::path> inputs_of(const Data& settings) {
  const Data& balance = settings["balance"];
  Data::List named = balance["average"].as_list();
  named.insert(named.end(), {balance["layers"], balance["score"], balance["calibrate"], settings["estimate"]["table"],
                             settings["estimate"]["calibrate"], settings["pipeline"]["plan"], settings["job_file"]});
  std::vector<fs::path> inputs;
  for (const Data& path : named) {
    if (!path.is_null()) inputs.emplace_back(path.as_text());
  }
  for (const Data& one : {settings["model"], settings["cluster"]["gpu"], settings["training"]["stack"]}) {
    if (!one.is_null()) inputs.push_back(typed_path(one.text("name"), one.text("base")));
  }
  return inputs;
}

/// Any file in a model's folder may be part of the model, but for an earlier report.
bool is_read_from(const fs::path& input, const fs::path& file) {
  std::error_code absent;
  return fs::equivalent(input, file, absent) ||
         (fs::equivalent(input, fs::absolute(file).parent_path(), absent) && file.extension() != ".html");
}

void guard_file(const Context& context, const Data& path) {
  if (!fs::exists(path.as_text())) return;
  const auto refuse = [&](const std::string& cause, const std::string& works) {
    throw Error(fmt::format("cannot write to {}", path.as_text()),
                {.where = path.origin(), .cause = cause, .works = works});
  };
  if (!fs::is_regular_file(path.as_text())) refuse("it is there, and is no plain file", "the name of a file");
  for (const fs::path& input : inputs_of(context.settings)) {
    if (is_read_from(input, path.as_text())) refuse("it is an input of this job", "another name");
  }
  if (!context.settings["output"].flag("force")) refuse("it already exists", "--force to replace it, or another name");
}

}  // namespace

void guard_files(const Context& context, const Data::List& paths) {
  for (const Data& path : paths) {
    if (path.is_null()) continue;
    if (std::ranges::count(paths, path) > 1)
      throw Error("two of the outputs are one file", {.where = path.origin(), .works = "two names"});
    guard_file(context, path);
  }
}

void write_file(const Context& context, const Data& path, std::string_view text) {
  Staging staging(path.as_text(), {.sync = context.settings["output"].flag("sync", true)});
  staging.start({}, std::ssize(text));
  const File file = staging.create("file");
  file.write(0, bytes_in(text));
  file.flush();
  staging.publish_as_file("file");
  context.work.note("wrote " + path.as_text());
}

}  // namespace shardwright
