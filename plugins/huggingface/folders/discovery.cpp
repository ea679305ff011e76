#include "discovery.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/storage.hpp>
#include <shardwright/text.hpp>

#include "../extensions.hpp"
#include "bounds.hpp"
#include "descent.hpp"
#include "inventory.hpp"
#include "library_files.hpp"
#include "lifting.hpp"
#include "references.hpp"
#include "run_names.hpp"
#include "verl_layout.hpp"

namespace shardwright::huggingface {
namespace fs = std::filesystem;
namespace {

constexpr int max_descents = 4;

/// A checkpoint, and the way to it.
struct Route {
  std::string format;
  Checkpoint checkpoint;
  /// What the format read.
  Location end;
  /// The folders on the way, innermost first.
  std::vector<Location> folders{};
  std::string why{};
};

[[noreturn]] void refuse_lost(const Descent& descent) {
  throw Error(
      fmt::format("{} is {}, and cannot be read", descent.entry.string(),
                  descent.why.empty() ? "the model" : descent.why),
      {.cause = fmt::format("it is a link to {}, which is not there", fs::read_symlink(descent.entry.path()).string()),
       .works = "repair the link, or give an earlier step as the model"});
}

void require_published(const Location& folder) {
  if (std::error_code unreadable; !exists(folder / unfinished_name, unreadable)) return;
  throw Error(fmt::format("{} is not whole", folder.string()),
              {.cause = fmt::format("it has {}: a job is putting its files there, or was stopped while it did",
                                    unfinished_name),
               .works = "wait for that job, or run its command again, which finishes the output"});
}

class Explorer {
 public:
  explicit Explorer(const Registry& registry) : registry_(registry) {}

  std::optional<Route> follow(const Location& path, int descents) const {
    if (!is_directory(path)) return read(path, surest_format(registry_, path).first);
    require_published(path);
    if (const Location component = component_of(path); !component.empty()) {
      if (auto route = follow(component, max_descents); route && has_weights(*route)) {
        // The component's files keep their place in the pipeline's folder.
        route->folders = {path};
        route->why = "the main model of its folder; the other parts are copied as they are";
        return route;
      }
    }
    const std::string format = surest_format(registry_, path).first;
    const bool is_put_off = format == format_name && descents < max_descents && defers_to_steps(path);
    std::optional<Route> found = is_put_off ? std::nullopt : read(path, format);
    if (descents == max_descents) return found;
    if (found && has_weights(*found)) return with_values(std::move(*found), descents);
    if (auto inner = descend(path, descents)) return inner;
    return is_put_off ? read(path, format) : std::move(found);
  }

  /// Nothing if no format reads it.
  std::optional<Checkpoint> headers_of(const Location& path) const {
    try {
      std::error_code unreadable;
      if (!is_regular_file(path, unreadable) && !is_directory(path, unreadable)) return std::nullopt;
      auto route = read(path, surest_format(registry_, path).first);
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

  static bool is_ungathered(const Checkpoint& checkpoint) {
    return !checkpoint.files.empty() && !checkpoint.plan &&
           std::ranges::any_of(checkpoint.tensors, [](const StoredTensor& tensor) {
             return tensor.shape == Shape{0} && name_fits(tensor.name, {"*.weight", "*.lora_*"});
           });
  }

  /// Trainer leaves the step that DeepSpeed or FSDP saved beside its own copy of the weights.
  Route with_values(Route found, int descents) const {
    std::optional<Route> inner = is_ungathered(found.checkpoint) ? descend(found.end, descents) : std::nullopt;
    if (!inner || is_ungathered(inner->checkpoint)) return found;
    inner->why = fmt::format("since {} was saved without its values", found.checkpoint.files.front().name);
    return std::move(*inner);
  }

  std::optional<Route> read(const Location& path, const std::string& format) const {
    if (format.empty()) return std::nullopt;
    Route route{format, read_checkpoint(registry_, format, path), path};
    if (Location side = verl_side_folder(path); !side.empty() && route.checkpoint.provenance)
      route.checkpoint.provenance->side_folder = std::move(side);
    if (is_directory(path)) route.folders.push_back(path);
    return route;
  }

  std::optional<Route> descend(const Location& folder, int descents) const {
    const Probes probes{[&](const Location& path) { return surest_format(registry_, path).second; },
                        [&](const Location& path) {
                          const std::optional<Checkpoint> headers = headers_of(path);
                          return headers && holds_no_model(*headers);
                        }};
    const Descent descent = descent_from(folder, descents > 0 || step_in(spelt_out(folder)), probes);
    if (descent.entry.empty()) return std::nullopt;
    const bool is_lost = is_dangling_link(descent.entry);
    std::optional<Route> inner = is_lost ? std::nullopt : follow(descent.entry, descents + 1);
    if (!inner || inner->checkpoint.files.empty()) {
      // A folder with a config still serves where no weights are needed.
      if ((!descent.is_binding && !is_lost) || exists(folder / config_name)) return std::nullopt;
      if (is_lost) refuse_lost(descent);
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

bool has_config(const Location& folder) { return exists(folder / config_name) || exists(folder / adapter_config_name); }

/// Some formats keep the weights in a step's folder and all else around it, even if there is only that step.
bool is_models_folder(const Location& folder) {
  const std::vector<Location> entries = list_folder(folder);
  return has_config(folder) ||
         std::ranges::any_of(entries, [](const Location& entry) { return loader_reads(entry.filename().native()); }) ||
         std::ranges::count_if(entries, is_directory_quietly) == 1;
}

Premises premises_of(const Route& route, const Location& given) {
  Premises premises{given, {}};
  const Checkpoint& checkpoint = route.checkpoint;
  // A config alone stands for no model's folder.
  if (route.folders.empty() && checkpoint.files.empty() && checkpoint.absent.empty()) return premises;
  if (const Location side = checkpoint.provenance ? checkpoint.provenance->side_folder : Location();
      !side.empty() && spelt_out(side) != spelt_out(checkpoint.folder))
    premises.folders.emplace_back(side, Scope::model);
  if (route.folders.empty()) premises.folders.emplace_back(absolute(given).parent_path(), Scope::lone_file);
  for (const Location& folder : route.folders) {
    const bool is_settled =
        std::ranges::any_of(premises.folders, [](const auto& inner) { return has_config(inner.first); });
    const bool is_models = premises.folders.empty() || (!is_settled && is_models_folder(folder));
    premises.folders.emplace_back(folder, is_models ? Scope::model : Scope::run);
  }
  return premises;
}

[[noreturn]] void refuse_unknown(const Registry& registry, const Location& path) {
  // This refuses a Git LFS pointer.
  if (is_regular_file(path)) read_bytes(path, 0, std::min<std::int64_t>(file_size(path), 64));
  throw Error(fmt::format("{} is no checkpoint that a loaded plugin reads", path.string()),
              {.cause = is_directory(path) && list_folder(path).empty() ? "the folder is empty" : "",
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

/// Neither a folder that a library saved or an upload of one, nor an output of ours, whose layout is already settled.
bool is_trainers_save(const Route& route, const Premises& premises) {
  const Checkpoint& checkpoint = route.checkpoint;
  const auto is_ours = [](const auto& folder) { return exists(folder.first / job_file_name); };
  if (checkpoint.plan || checkpoint.files.empty() || std::ranges::any_of(premises.folders, is_ours)) return false;
  const auto name = weights_name(fs::path(checkpoint.files.front().name).filename().native());
  const bool is_librarys = route.format == format_name || (name && name->role() == WeightsName::Role::model);
  return !is_librarys || route.folders.size() > 1 || !exists(checkpoint.folder / config_name) ||
         std::ranges::any_of(list_folder(checkpoint.folder), is_trainer_state);
}

/// Whether a config, a list of parts or the model's code looks for the tokenizer in its subfolder.
bool names_tokenizer_folder(const Premises& premises) {
  const std::string name = fs::path(tokenizer_folder).parent_path();
  return std::ranges::any_of(premises.folders, [&](const auto& folder) {
    const References references = references_in(folder.first, true);
    return references.names.contains(name) && !references.by_convention.contains(name);
  });
}

bool has_tokenizer_folder(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.side_files,
                             [](const SideFile& side) { return side.name.starts_with(tokenizer_folder); });
}

/// Such a model is converted all the same, since its user may load the missing parts from elsewhere.
std::vector<std::string> missing_parts(const Checkpoint& checkpoint) {
  std::vector<std::string> notes;
  for (const auto& [part, list] : needed_parts([&](std::string_view name) { return side_config(checkpoint, name); })) {
    const std::string& folder = part;
    const auto is_inside = [&](const auto& thing) { return (thing.name + "/").starts_with(folder); };
    if (std::ranges::none_of(checkpoint.side_files, is_inside) &&
        std::ranges::none_of(checkpoint.account.objections, is_inside) &&
        !spelt_out(checkpoint.folder).string().ends_with("/" + folder.substr(0, folder.size() - 1)))
      notes.push_back(fmt::format("{} names the part {}, which is missing", list, part));
  }
  return notes;
}

/// A base's first module is its model, wherever that lies.
void leave_first_modules_weights(Checkpoint& base) {
  const std::string module =
      main_component([&](std::string_view name) { return name == modules_name ? side_config(base, name) : Data(); });
  std::erase_if(base.side_files, [&](const SideFile& side) {
    const auto name = weights_name(fs::path(side.name).filename().native());
    const bool goes = !module.empty() && fs::path(side.name).parent_path() == module && name &&
                      name->role() == WeightsName::Role::model;
    if (goes) base.account.leave_out(side.name, replaced_by_checkpoint);
    return goes;
  });
}

}  // namespace

Checkpoint discover_base(const Location& path, const FileChoices& choices) {
  Checkpoint base;
  base.folder = is_directory(path) ? path : absolute(path).parent_path();
  require_published(base.folder);
  Premises premises{path, {}};
  if (path.extension() == ".json" && !is_directory(path) && !is_weights_file(path.string())) {
    base.side_files.push_back({.name = std::string(config_name), .size_bytes = file_size(path), .source = path});
  } else {
    premises.folders.emplace_back(base.folder, is_directory(path) ? Scope::base : Scope::lone_file);
  }
  take_inventory(base, premises, choices, [](const Location&) { return std::optional<Checkpoint>(); });
  leave_first_modules_weights(base);
  lift_first_module(base);
  for (SideFile& side : base.side_files) side.source = path_of(base, side);
  return base;
}

Discovered discover(const Registry& registry, const Location& path, const FileChoices& choices) {
  const Explorer explorer(registry);
  std::optional<Route> route = explorer.follow(path, 0);
  if (!route) refuse_unknown(registry, path);
  Checkpoint& checkpoint = route->checkpoint;

  const Premises premises = premises_of(*route, path);
  for (const auto& folder : premises.folders) require_published(folder.first);
  take_inventory(checkpoint, premises, choices, [&](const Location& file) { return explorer.headers_of(file); });
  if (checkpoint.files.empty() && checkpoint.absent.empty()) note_unread_weights(checkpoint);
  if (!checkpoint.plan) lift_first_module(checkpoint);
  if (has_tokenizer_folder(checkpoint) && is_trainers_save(*route, premises) && !names_tokenizer_folder(premises))
    lift_tokenizer(checkpoint);
  std::vector<std::string> notes = missing_parts(checkpoint);
  if (route->end != path) {
    notes.insert(notes.begin(),
                 fmt::format("reading {}{}{}", route->end.string(), route->why.empty() ? "" : ", ", route->why));
  }
  return {route->format, std::move(checkpoint), join(notes, "; ")};
}

}  // namespace shardwright::huggingface
