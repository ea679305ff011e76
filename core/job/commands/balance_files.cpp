// The single files that `balance` writes.
#include <fmt/format.h>

#include "job/commands/balance_steps.hpp"
#include "transfer/staging.hpp"

namespace shardwright {
namespace fs = std::filesystem;

void guard_file(const Context& context, const Data& path) {
  if (path.is_null() || !fs::exists(path.as_text())) return;
  const auto refuse = [&](const std::string& cause, const std::string& works) {
    throw Error(fmt::format("cannot write to {}", path.as_text()),
                {.where = path.origin(), .cause = cause, .works = works});
  };
  if (!fs::is_regular_file(path.as_text())) refuse("it is there, and is no plain file", "the name of a file");
  const Data& own = context.settings["balance"];
  Data::List inputs = own["average"].as_list();
  inputs.insert(inputs.end(), {own["layers"], own["score"], own["calibrate"], context.settings["job_file"]});
  for (const Data& input : inputs) {
    std::error_code absent;
    if (!input.is_null() && fs::equivalent(input.as_text(), path.as_text(), absent))
      refuse("it is an input of this job", "another name");
  }
  if (!context.settings["output"].flag("force")) refuse("it already exists", "--force to replace it, or another name");
}

void write_file(const Context& context, const Data& path, std::string_view text) {
  Staging staging(path.as_text(), "", context.settings["output"].flag("sync", true));
  File(staging.folder() / "file", File::Mode::create).write(0, bytes_in(text));
  staging.publish_as_file("file");
  context.work.note("wrote " + path.as_text());
}

}  // namespace shardwright
