#include "job/input.hpp"

#include <fmt/format.h>

#include "base/blame.hpp"
#include "base/file.hpp"
#include "base/parse.hpp"
#include "base/text.hpp"
#include "formats/hub_cache.hpp"
#include "formats/side_files.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

std::string detect_format(const Registry& registry, const fs::path& path) {
  std::string best;
  int surest = 0;
  for (const std::string& name : registry.names<Format>()) {
    if (const int sureness =
            call_plugin<Format>(registry, name, [&](const Format& format) { return format.recognise(path); });
        sureness > surest) {
      surest = sureness;
      best = name;
    }
  }
  if (!best.empty()) return best;
  if (fs::is_regular_file(path)) {
    const File file(path, File::Mode::read);
    refuse_lfs_pointer(path, file.read_text(0, std::min<std::int64_t>(file.size(), 64)));
  }
  throw Error(fmt::format("{} is no checkpoint that a loaded plugin reads", path.string()),
              {.cause = fs::is_directory(path) && fs::is_empty(path) ? "the folder is empty" : "",
               .works = "a folder or file in one of these formats: " + join(registry.names<Format>())});
}

bool compares_replicas(const Data& how) {
  if (how.is_null() || how.as_text() == "compare") return true;
  if (how.as_text() == "first") return false;
  throw Error(fmt::format("unknown way to treat replicas: `{}`", how.as_text()),
              {.where = how.origin(), .works = "compare or first"});
}

}  // namespace

Input::Input(const Context& context, std::string_view key, ReadOptions options) : context_(context) {
  const Data& model = context.settings[key];
  if (model.is_null())
    throw Error("no model is given", {.works = "name one after the command, or set `model` in the job file"});
  label_ = model.text("name");
  path_ = locate_model(label_, model.text("base"), model.origin());
  format_ = detect_format(context.registry(), path_);
  open_ = std::make_shared<const OpenCheckpoint>(
      call_plugin<Format>(context.registry(), format_, [&](const Format& format) { return format.read(path_); }));
  if (!compares_replicas(context.settings["replicas"])) options.compare_replicas = false;
  for (const StoredTensor& tensor : checkpoint().tensors)
    sources_.push_back(std::make_shared<const StoredSource>(open_, tensor, options));
}

Data Input::config() const {
  const bool is_config = checkpoint().files.empty() && !checkpoint().plan && fs::is_regular_file(path_);
  if (!is_config && std::ranges::count(checkpoint().side_files, config_name, &SideFile::name) == 0) return {};
  Data config = read_json_file(is_config ? path_ : checkpoint().folder / config_name);
  config.as_table();
  return config;
}

std::string Input::absence() const {
  if (checkpoint().absent.empty()) return {};
  std::vector<std::string> names;
  Shape ranks;
  for (const StoredFile& file : checkpoint().absent) {
    names.push_back(file.name);
    if (file.rank) ranks.push_back(*file.rank);
  }
  const std::string which =
      ranks.empty() ? "" : fmt::format(" ({} {})", ranks.size() == 1 ? "rank" : "ranks", number_ranges(ranks));
  return fmt::format("{} {} missing{}", some_of(names, 8), names.size() == 1 ? "is" : "are", which);
}

void Input::require_weights() const {
  if (const std::string missing = absence(); !missing.empty()) {
    throw Error(fmt::format("{} is incomplete", label_),
                {.cause = missing, .works = "copy the files here, or write them again with --only-ranks"});
  }
  if (!checkpoint().tensors.empty()) return;
  const std::string download = download_command_for(checkpoint().folder);
  throw Error(fmt::format("{} has no weights that a loaded plugin reads", label_),
              {.cause = join(checkpoint().notes, "; "),
               .works = download.empty() ? "a folder with .safetensors files; `plan` and `inspect` need only the config"
                                         : download});
}

}  // namespace shardwright
