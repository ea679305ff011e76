#include "formats/discovery.hpp"

#include <fmt/format.h>

#include "base/file.hpp"
#include "base/text.hpp"
#include "formats/bounds.hpp"
#include "formats/builtin.hpp"
#include "formats/descent.hpp"
#include "formats/inventory.hpp"
#include "formats/run_names.hpp"
#include "registry/blame.hpp"
#include "transfer/one_job.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr int max_descents = 4;

/// A checkpoint, and the way to it.
struct Route {
  std::string format;
  Checkpoint checkpoint;
  /// What the format read.
  fs::path end;
  /// The folders on the way, innermost first.
  std::vector<fs::path> folders{};
  std::string why{};
};

class Explorer {
 public:
  explicit Explorer(const Registry& registry) : registry_(registry) {}

  std::optional<Route> follow(const fs::path& path, int descents) const {
    if (!fs::is_directory(path)) return read(path, surest_format(path).first);
    if (const fs::path component = component_of(path); !component.empty()) {
      if (auto route = follow(component, max_descents); route && has_weights(*route)) {
        // The component's files keep their place in the pipeline's folder.
        route->folders = {path};
        route->why = "the main model of its folder; the other parts are copied as they are";
        return route;
      }
    }
    const std::string format = surest_format(path).first;
    const bool is_put_off = format == huggingface_format && descents < max_descents && defers_to_steps(path);
    std::optional<Route> found = is_put_off ? std::nullopt : read(path, format);
    if (descents == max_descents || (found && has_weights(*found))) return found;
    if (auto inner = descend(path, descents)) return inner;
    return is_put_off ? read(path, format) : std::move(found);
  }

  /// Nothing if no format reads it.
  std::optional<Checkpoint> headers_of(const fs::path& path) const {
    try {
      std::error_code unreadable;
      if (!fs::is_regular_file(path, unreadable) && !fs::is_directory(path, unreadable)) return std::nullopt;
      auto route = read(path, surest_format(path).first);
      if (route && !route->checkpoint.files.empty()) return std::move(route->checkpoint);
    } catch (const Cancelled&) {
      throw;
    } catch (const Error&) {
      // Its name must then tell what it is.
    }
    return std::nullopt;
  }

 private:
  static bool has_weights(const Route& route) {
    return !route.checkpoint.files.empty() || !route.checkpoint.absent.empty();
  }

  /// The name is empty if no format knows it.
  std::pair<std::string, int> surest_format(const fs::path& path) const {
    std::pair<std::string, int> best;
    for (const std::string& name : registry_.names<Format>()) {
      const int sureness =
          call_plugin<Format>(registry_, name, [&](const Format& format) { return format.recognise(path); });
      if (sureness > best.second) best = {name, sureness};
    }
    return best;
  }

  std::optional<Route> read(const fs::path& path, const std::string& format) const {
    if (format.empty()) return std::nullopt;
    Route route{format, call_plugin<Format>(registry_, format, [&](const Format& one) { return one.read(path); }),
                path};
    if (fs::is_directory(path)) route.folders.push_back(path);
    return route;
  }

  std::optional<Route> descend(const fs::path& folder, int descents) const {
    const Probes probes{[&](const fs::path& path) { return surest_format(path).second; },
                        [&](const fs::path& path) {
                          const std::optional<Checkpoint> headers = headers_of(path);
                          return headers && holds_no_model(*headers);
                        }};
    const Descent descent = descent_from(folder, descents > 0 || step_in(spelt_out(folder)), probes);
    if (descent.entry.empty()) return std::nullopt;
    std::optional<Route> inner = follow(descent.entry, descents + 1);
    if (!inner || inner->checkpoint.files.empty()) {
      // A folder with a config still serves where no weights are needed.
      if (!descent.is_binding || fs::exists(folder / config_name)) return std::nullopt;
      throw Error(fmt::format("{} is {}, and holds no checkpoint that a loaded plugin reads", descent.entry.string(),
                              descent.why),
                  {.cause = "its save may not have finished", .works = "the folder of an earlier step as the model"});
    }
    inner->folders.push_back(folder);
    if (!descent.why.empty()) inner->why = descent.why;
    return inner;
  }

  const Registry& registry_;
};

bool has_config(const fs::path& folder) {
  return fs::exists(folder / config_name) || fs::exists(folder / adapter_config_name);
}

/// Some formats keep the weights in a step's folder and all else around it, even if there is only that step.
bool is_models_folder(const fs::path& folder) {
  const std::vector<fs::path> entries = list_folder(folder);
  const auto is_subfolder = [](const fs::path& entry) {
    std::error_code unreadable;
    return fs::is_directory(entry, unreadable);
  };
  return has_config(folder) ||
         std::ranges::any_of(entries, [](const fs::path& entry) { return loader_reads(entry.filename().native()); }) ||
         std::ranges::count_if(entries, is_subfolder) == 1;
}

Premises premises_of(const Route& route, const fs::path& given) {
  Premises premises{given, {}};
  const Checkpoint& checkpoint = route.checkpoint;
  // A config alone stands for no model's folder.
  if (route.folders.empty() && checkpoint.files.empty() && checkpoint.absent.empty()) return premises;
  if (const fs::path side = checkpoint.provenance ? checkpoint.provenance->side_folder : fs::path();
      !side.empty() && spelt_out(side) != spelt_out(checkpoint.folder))
    premises.folders.emplace_back(side, Scope::model);
  if (route.folders.empty()) premises.folders.emplace_back(fs::absolute(given).parent_path(), Scope::lone_file);
  for (const fs::path& folder : route.folders) {
    const bool is_settled =
        std::ranges::any_of(premises.folders, [](const auto& inner) { return has_config(inner.first); });
    const bool is_models = premises.folders.empty() || (!is_settled && is_models_folder(folder));
    premises.folders.emplace_back(folder, is_models ? Scope::model : Scope::run);
  }
  return premises;
}

[[noreturn]] void refuse_unknown(const Registry& registry, const fs::path& path) {
  if (fs::is_regular_file(path)) {
    const File file(path, File::Mode::read);
    refuse_lfs_pointer(path, file.read_text(0, std::min<std::int64_t>(file.size(), 64)));
  }
  throw Error(fmt::format("{} is no checkpoint that a loaded plugin reads", path.string()),
              {.cause = fs::is_directory(path) && list_folder(path).empty() ? "the folder is empty" : "",
               .works = "a folder or file in one of these formats: " + join(registry.names<Format>())});
}

/// Says why a folder that seems to have weights has none.
void note_unread_weights(Checkpoint& checkpoint) {
  std::vector<std::string> names;
  for (const SideFile& side : checkpoint.side_files) {
    if (is_weights_file(side.name)) names.push_back(side.name);
  }
  if (!names.empty()) checkpoint.notes.push_back("no loaded format reads these as the model: " + some_of(names, 6));
}

}  // namespace

Checkpoint discover_base(const fs::path& path, const FileChoices& choices) {
  Checkpoint base;
  base.folder = fs::is_directory(path) ? path : fs::absolute(path).parent_path();
  Premises premises{path, {}};
  if (path.extension() == ".json" && !fs::is_directory(path) && !is_weights_file(path.native())) {
    base.side_files.push_back(
        {.name = std::string(config_name), .size_bytes = std::int64_t(fs::file_size(path)), .source = path});
  } else {
    premises.folders.emplace_back(base.folder, fs::is_directory(path) ? Scope::base : Scope::lone_file);
  }
  take_inventory(base, premises, choices, [](const fs::path&) { return std::optional<Checkpoint>(); });
  for (SideFile& side : base.side_files) side.source = path_of(base, side);
  return base;
}

Discovered discover(const Registry& registry, const fs::path& path, const FileChoices& choices) {
  const Explorer explorer(registry);
  std::optional<Route> route = explorer.follow(path, 0);
  if (!route) refuse_unknown(registry, path);
  Checkpoint& checkpoint = route->checkpoint;
  require_one_job(checkpoint);
  take_inventory(checkpoint, premises_of(*route, path), choices,
                 [&](const fs::path& file) { return explorer.headers_of(file); });
  if (checkpoint.files.empty() && checkpoint.absent.empty()) note_unread_weights(checkpoint);
  const std::string note = route->end == path ? ""
                                              : fmt::format("reading {}{}{}", route->end.string(),
                                                            route->why.empty() ? "" : ", ", route->why);
  return {route->format, std::move(checkpoint), note};
}

}  // namespace shardwright
