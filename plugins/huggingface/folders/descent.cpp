#include "descent.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <map>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/text.hpp>

#include "file_names.hpp"
#include "library_files.hpp"
#include "references.hpp"
#include "run_names.hpp"
#include "verl_layout.hpp"

namespace shardwright::huggingface {
namespace {

constexpr std::int64_t max_tracker_bytes = 256;

using Paths = std::vector<Location>;

bool may_enter(const Location& folder) { return is_directory_quietly(folder) && may_read(folder, true); }

std::string tracked_name(const Location& tracker) {
  std::string text = read_text_file(tracker, max_tracker_bytes);
  std::erase_if(text, [](unsigned char letter) { return std::isspace(letter) != 0; });
  return text;
}

/// A trainer names its last complete save in a small file, since the highest number may be one that it did not finish.
Location tracked_step(const Location& tracker, const Paths& entries) {
  const std::string text = tracked_name(tracker);
  const auto found = std::ranges::find_if(entries, [&](const Location& entry) {
    return is_directory_quietly(entry) &&
           (entry.filename() == text || (is_digits(text) && step_in(entry) && step_in(entry) == step_in(text)));
  });
  return found == entries.end() ? Location() : *found;
}

Location tracker_among(const Paths& entries) {
  const auto found =
      std::ranges::find_if(entries, [](const Location& entry) { return is_tracker(entry) && is_regular_file(entry); });
  return found == entries.end() ? Location() : *found;
}

/// One numbered file is no model, and a .bin is as often data.
bool may_be_model_file(const Location& path) {
  const auto name = weights_name(path.filename().native());
  return name && name->shards == 0 && !is_trainer_state(path) &&
         (name->ending != "bin" || name_fits(name->stem, {"*model*", "*weight*"}) || step_in(path));
}

/// A link to nothing that is named as a save still says which one is meant.
bool is_lost_save(const Location& path) {
  if (!is_dangling_link(path)) return false;
  return path.has_extension() ? may_be_model_file(path) : step_in(path) || finality_of(path) > 0;
}

bool gathers_steps(const Location& folder) {
  return name_fits(folder.filename().native(), {"checkpoint", "checkpoints", "ckpt", "ckpts"});
}

/// The entries of a folder that could be its model, by kind.
struct Contenders {
  Paths finals;
  /// The latest of each series.
  Paths steps;
  Paths others;
  bool has_trainer_state = false;
};

bool holds_checkpoint(const Location& folder, const Probes& probes) {
  if (!may_enter(folder)) return false;
  const int sureness = probes.sureness(folder);
  if (sureness > 1 || !component_of(folder).empty()) return true;
  return std::ranges::any_of(list_folder(folder), [&](const Location& entry) {
    if (is_directory_quietly(entry)) return gathers_steps(folder) && step_in(entry).has_value();
    const bool is_weights = is_weights_file(entry.filename().native()) && !is_trainer_state(entry);
    return is_tracker(entry) ||
           (is_weights && (sureness > 0 || (may_be_model_file(entry) && probes.sureness(entry) > 0)));
  });
}

Contenders contenders_in(const Location& folder, const Paths& entries, const Probes& probes) {
  Contenders found;
  std::map<std::string, Location> latest;
  const References references = references_in(folder, true);
  for (const Location& entry : entries) {
    const std::string name = entry.filename();
    found.has_trainer_state = found.has_trainer_state || is_trainer_state(entry);
    // A trainer writes a step under a name like these until it is complete.
    if (name.starts_with('.') || name_fits(name, {"tmp[-_]*", "*[-_.]tmp"}) || is_trainer_state(entry) ||
        references.names.contains(name))
      continue;
    const bool is_folder = is_directory_quietly(entry);
    if (!is_folder && !is_lost_save(entry) && (!may_be_model_file(entry) || probes.sureness(entry) == 0)) continue;
    if (step_in(entry)) {
      latest[series_of(entry)] = entry;  // The entries are in natural order.
    } else if (finality_of(entry) > 0) {
      found.finals.push_back(entry);
    } else if (!is_folder || gathers_steps(entry) || holds_checkpoint(entry, probes)) {
      found.others.push_back(entry);
    }
  }
  for (auto& series : latest) found.steps.push_back(std::move(series.second));
  return found;
}

[[noreturn]] void refuse_choice(const Location& folder, const Paths& rivals) {
  std::vector<std::string> names;
  for (const Location& rival : rivals) names.push_back(rival.filename());
  throw Error(fmt::format("{} holds several checkpoints", folder.string()),
              {.cause = "nothing shows which is meant: " + some_of(names, 8),
               .works = fmt::format("one of them as the model, such as {}", rivals.front().string())});
}

/// Leaves those that are neither an optimizer's nor a link to an earlier one.
void thin_out(Paths& rivals, const Probes& probes) {
  if (rivals.size() < 2) return;
  std::set<Location> seen;
  std::erase_if(rivals, [&](const Location& rival) {
    return !seen.insert(weakly_canonical(rival)).second || (!step_in(rival) && probes.holds_no_model(rival));
  });
}

}  // namespace

bool may_read(const Location& path, bool is_folder) {
  return !path.is_local() ||
         ::faccessat(AT_FDCWD, path.path().c_str(), is_folder ? R_OK | X_OK : R_OK, AT_EACCESS) == 0;
}

bool is_dangling_link(const Location& path) {
  std::error_code unreadable;
  return is_symlink(path, unreadable) && !exists(path, unreadable);
}

Descent descent_from(const Location& folder, bool is_step, const Probes& probes) {
  if (Descent part = verl_descent(folder, is_step); !part.entry.empty()) return part;
  const Paths entries = list_folder(folder);
  auto [finals, steps, others, has_trainer_state] = contenders_in(folder, entries, probes);
  const Location tracker = tracker_among(entries);
  const auto is_final = [](const Location& entry) { return finality_of(entry) == 2; };
  if (!tracker.empty() || std::ranges::any_of(finals, is_final)) std::erase_if(finals, std::not_fn(is_final));
  thin_out(finals, probes);
  if (finals.size() > 1) refuse_choice(folder, finals);
  if (!finals.empty()) return {finals.front(), is_final(finals.front()) ? "the final model" : "the latest step", true};

  if (!tracker.empty()) {
    if (Location step = tracked_step(tracker, entries); !step.empty())
      return {std::move(step), "the latest step", true};
    throw Error(
        fmt::format("{} names the step {}, which is not there", tracker.string(), Data(tracked_name(tracker)).json()),
        {.works = "the folder of a step as the model"});
  }

  // In any folder but a trainer's, a subfolder's model is not the folder's.
  if (steps.empty() && !is_step && !has_trainer_state)
    std::erase_if(others, [](const Location& entry) { return is_directory_quietly(entry) && !gathers_steps(entry); });
  // What a script saves at its end lies beside its steps.
  const auto usual = std::ranges::find_if(others, [](const Location& entry) {
    return name_fits(entry.filename().native(), {"model.pt", "model.pth", "model.ckpt", "pytorch_model_fsdp.bin"});
  });
  if (usual != others.end()) return {*usual};
  Paths rivals = steps;
  rivals.insert(rivals.end(), others.begin(), others.end());
  thin_out(rivals, probes);
  if (rivals.size() > 1) refuse_choice(folder, rivals);
  if (rivals.empty()) return {};
  return {rivals.front(), steps.empty() ? "" : "the latest step", !steps.empty()};
}

bool defers_to_steps(const Location& folder) {
  const Paths entries = list_folder(folder);
  const std::optional<WeightsName> usual = preferred_among(entries);
  if (usual && usual->role() == WeightsName::Role::model) return false;
  if (const Location tracker = tracker_among(entries); !tracker.empty()) {
    // Trainer saves an adapter beside the step that DeepSpeed saves of it.
    const Location step = tracked_step(tracker, entries);
    return !step.empty() && !(usual && step.filename().native().starts_with("global_step"));
  }
  return !usual && !exists(folder / config_name) && std::ranges::any_of(entries, [](const Location& entry) {
    return (is_directory_quietly(entry) || is_lost_save(entry)) && (step_in(entry) || finality_of(entry) > 0);
  });
}

Location component_of(const Location& folder) {
  const std::string name = main_component([&](std::string_view file) { return config_if_readable(folder / file); });
  if (name.empty() || !may_enter(folder / name) || exists(folder / manifest_name)) return {};
  return preferred_among(list_folder(folder / name)) && !preferred_among(list_folder(folder)) ? folder / name
                                                                                              : Location();
}

}  // namespace shardwright::huggingface
