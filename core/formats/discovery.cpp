#include "formats/discovery.hpp"

#include <fmt/format.h>

#include <array>
#include <set>

#include "base/file.hpp"
#include "base/text.hpp"
#include "formats/side_files.hpp"
#include "registry/blame.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr int max_descents = 3;
constexpr std::int64_t max_tracker_bytes = 256;
constexpr std::array step_words{"step", "iter", "checkpoint", "ckpt", "epoch"};

/// Empty if none does.
std::string surest_format(const Registry& registry, const fs::path& path) {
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
  return best;
}

/// The number that ends a name such as iter_0001000, step-20, epoch_3.pt or 500.
std::optional<std::int64_t> step_in(const fs::path& path) {
  const std::string name = lower((fs::is_directory(path) ? path.filename() : path.stem()).native());
  const std::string digits = name.substr(name.find_last_not_of("0123456789") + 1);
  const bool is_step = digits == name || std::ranges::any_of(step_words, [&](const char* word) {
                         return name.find(word) != std::string::npos;
                       });
  return is_step && !digits.empty() && digits.size() < 18 ? std::optional(std::stoll(digits)) : std::nullopt;
}

bool is_tracker(const fs::path& path) {
  const std::string name = path.filename();
  return (name == "latest" || (name.starts_with("latest") && name.ends_with(".txt"))) && fs::is_regular_file(path);
}

/// A trainer names its last complete save in a small file, since the highest number may be one that it did not finish.
fs::path tracked_step(const fs::path& tracker, const std::vector<fs::path>& entries) {
  std::string text = read_text_file(tracker, max_tracker_bytes);
  std::erase_if(text, [](char letter) { return std::isspace(static_cast<unsigned char>(letter)) != 0; });
  const auto found = std::ranges::find_if(entries, [&](const fs::path& entry) {
    return fs::is_directory(entry) &&
           (entry.filename() == text || (is_digits(text) && step_in(entry) && step_in(entry) == step_in(text)));
  });
  if (found != entries.end()) return *found;
  throw Error(fmt::format("{} names the step {}, which is not there", tracker.string(), Data(text).json()),
              {.works = "the folder of a step as the model"});
}

/// The entry of a folder to look in next; empty if there is none. `is_step` tells of the folder itself.
fs::path entry_to_enter(const Registry& registry, const fs::path& folder, bool is_step) {
  const std::vector<fs::path> entries = list_folder(folder);
  if (const auto tracker = std::ranges::find_if(entries, is_tracker); tracker != entries.end())
    return tracked_step(*tracker, entries);
  fs::path latest;
  std::vector<std::string> readable;
  for (const fs::path& entry : entries) {
    if (entry.filename().native().starts_with('.') || entry.extension() == ".json") continue;
    const bool is_folder = fs::is_directory(entry);
    if (step_in(entry) && (is_folder || !surest_format(registry, entry).empty())) {
      if (latest.empty() || step_in(entry) >= step_in(latest)) latest = entry;
    } else if (is_folder &&
               (entry.filename() == "checkpoint" || (is_step && !surest_format(registry, entry).empty()))) {
      readable.push_back(entry.filename());
    }
  }
  if (!latest.empty() || readable.empty()) return latest;
  if (readable.size() == 1) return folder / readable.front();
  throw Error(fmt::format("{} holds several checkpoints", folder.string()),
              {.works = "one of its folders: " + some_of(readable, 8)});
}

/// A trainer's format says only where to look. Its own indexes stay behind, and so do a training folder's logs.
void add_side_files(Checkpoint& checkpoint, const fs::path& folder, bool is_outer) {
  Checkpoint scanned;
  scanned.folder = folder;
  std::set<fs::path> own;
  for (const StoredFile& file : checkpoint.files) {
    own.insert(fs::absolute(checkpoint.folder / file.name).lexically_normal());
    // The scan lists a subfolder with weights as a whole.
    scanned.files.push_back({contains(file.name, '/') ? file.name.substr(0, file.name.find('/') + 1) : file.name});
  }
  find_side_files(scanned);
  for (SideFile& side : scanned.side_files) {
    side.source = folder / side.name;
    const bool is_log = is_outer && contains(side.name, '/');
    if (is_log || is_tracker(side.source) || own.contains(fs::absolute(side.source).lexically_normal()) ||
        std::ranges::count(checkpoint.side_files, side.name, &SideFile::name) > 0)
      continue;
    checkpoint.side_files.push_back(std::move(side));
  }
  if (!is_outer) checkpoint.notes.insert(checkpoint.notes.end(), scanned.notes.begin(), scanned.notes.end());
}

std::optional<Discovered> discover(const Registry& registry, const fs::path& path, int descents) {
  std::optional<Discovered> found;
  if (const std::string name = surest_format(registry, path); !name.empty()) {
    found = {name, call_plugin<Format>(registry, name, [&](const Format& format) { return format.read(path); }), ""};
    Checkpoint& checkpoint = found->checkpoint;
    if (checkpoint.provenance && !checkpoint.provenance->side_folder.empty())
      add_side_files(checkpoint, checkpoint.provenance->side_folder, false);
    if (!checkpoint.files.empty() || !checkpoint.absent.empty()) return found;
  }
  if (descents == max_descents || !fs::is_directory(path)) return found;
  const fs::path entry = entry_to_enter(registry, path, descents > 0 || step_in(fs::absolute(path / "").parent_path()));
  if (entry.empty()) return found;
  std::optional<Discovered> inner = discover(registry, entry, descents + 1);
  if (!inner || inner->checkpoint.files.empty()) {
    if (found || !step_in(entry)) return found;
    throw Error(
        fmt::format("{} is the latest step, and holds no checkpoint that a loaded plugin reads", entry.string()),
        {.cause = "its save may not have finished", .works = "the folder of an earlier step as the model"});
  }
  if (inner->note.empty()) inner->note = fmt::format("reading {}, the latest step", entry.string());
  if (fs::exists(path / config_name) &&
      std::ranges::count(inner->checkpoint.side_files, config_name, &SideFile::name) == 0)
    add_side_files(inner->checkpoint, path, true);
  return inner;
}

}  // namespace

Checkpoint discover_base(const fs::path& path, const FileChoices& /*choices*/) {
  Checkpoint base;
  base.folder = fs::is_directory(path) ? path : fs::absolute(path).parent_path();
  if (path.extension() == ".json" && !fs::is_directory(path)) {
    base.side_files.push_back(
        {.name = std::string(config_name), .size_bytes = std::int64_t(fs::file_size(path)), .source = path});
  } else {
    find_side_files(base);
  }
  for (SideFile& side : base.side_files) side.source = path_of(base, side);
  return base;
}

Discovered discover(const Registry& registry, const fs::path& path, const FileChoices& /*choices*/) {
  if (auto found = discover(registry, path, 0)) return std::move(*found);
  if (fs::is_regular_file(path)) {
    const File file(path, File::Mode::read);
    refuse_lfs_pointer(path, file.read_text(0, std::min<std::int64_t>(file.size(), 64)));
  }
  throw Error(fmt::format("{} is no checkpoint that a loaded plugin reads", path.string()),
              {.cause = fs::is_directory(path) && list_folder(path).empty() ? "the folder is empty" : "",
               .works = "a folder or file in one of these formats: " + join(registry.names<Format>())});
}

}  // namespace shardwright
