#include "job/single_files.hpp"

#include <set>

#include "storage/connections.hpp"
#include "storage/guard.hpp"
#include "storage/staging.hpp"

namespace shardwright {
namespace fs = std::filesystem;

void guard_files(const Context& context, const Data::List& paths) {
  // The others might find the file that the first has just written.
  if (!context.processes.is_first()) return;
  std::set<fs::path> seen;
  for (const Data& path : paths) {
    if (path.is_null()) continue;
    if (!seen.insert(fs::weakly_canonical(fs::absolute(path.as_text()))).second)
      throw Error("two of the outputs are one file", {.where = path.origin(), .works = "two names"});
    guard_file(context.registry, context.settings, context.originals, path);
  }
}

void write_file(const Context& context, const Data& path, std::int64_t size_bytes,
                const std::function<void(WritableFile&)>& fill) {
  if (!context.processes.is_first()) return;
  const Data& options = context.settings["output"];
  guard_file(context.registry, context.settings, context.originals, path);
  Staging staging(path.as_text(), {.sync = options.flag("sync", true), .allowed = fs::perms::owner_all});
  staging.start({}, size_bytes);
  const auto file = staging.create("file", {});
  fill(*file);
  file->flush();
  require_no_storage_failure();
  staging.publish_as_file("file", options.flag("force"));
}

void write_file(const Context& context, const Data& path, std::string_view text) {
  write_file(context, path, std::ssize(text), [&](WritableFile& file) { file.write(0, bytes_in(text)); });
  context.work.note("wrote " + path.as_text());
}

}  // namespace shardwright
