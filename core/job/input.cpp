#include "job/input.hpp"

#include <fmt/format.h>

#include "base/parse.hpp"
#include "base/text.hpp"
#include "formats/discovery.hpp"
#include "formats/hub_cache.hpp"
#include "formats/renaming.hpp"
#include "formats/side_files.hpp"
#include "transfer/staging.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

bool compares_replicas(const Data& how) {
  if (how.is_null() || how.as_text() == "compare") return true;
  if (how.as_text() == "first") return false;
  throw Error(fmt::format("unknown way to treat replicas: `{}`", how.as_text()),
              {.where = how.origin(), .works = "compare or first"});
}

FileChoices file_choices(const Data& settings) { return {settings.flag("follow_links"), settings["keep"].as_texts()}; }

fs::path locate(const Data& model) {
  const fs::path typed = typed_path(model.text("name"), model.text("base"));
  if (const fs::path old = typed.empty() || fs::exists(typed) ? fs::path() : displaced_output(typed); !old.empty()) {
    throw Error(fmt::format("cannot find the model {}", typed.string()),
                {.cause = fmt::format("a job was killed while it replaced it, and it is whole in {}", old.string()),
                 .works = "move it back, or run that job again"});
  }
  return locate_model(model.text("name"), model.text("base"), model.origin());
}

const SideFile* side_file(const Checkpoint& checkpoint, std::string_view name) {
  const auto found = std::ranges::find(checkpoint.side_files, name, &SideFile::name);
  return found == checkpoint.side_files.end() ? nullptr : &*found;
}

void add_files(const Checkpoint& checkpoint, Originals& originals) {
  for (const StoredFile& file : checkpoint.files) originals.add_watched(checkpoint.folder / file.name);
  for (const SideFile& side : checkpoint.side_files) {
    const bool is_config = side.name == config_name || side.name == adapter_config_name;
    if (side.literal.empty())
      is_config ? originals.add_watched(path_of(checkpoint, side)) : originals.add_copied(path_of(checkpoint, side));
  }
}

Data config_of(const Checkpoint& checkpoint) {
  const SideFile* side = side_file(checkpoint, config_name);
  if (side == nullptr) return {};
  Data config =
      side->literal.empty() ? read_json_file(path_of(checkpoint, *side)) : parse_json(side->literal, side->name);
  if (!side->literal.empty()) config.set_origin("the config derived from the stored arguments");
  config.as_table();
  return config;
}

/// The base's weights are never opened, so a config and a tokenizer alone will do.
void take_side_files(const Data& model, const FileChoices& choices, Checkpoint& checkpoint) {
  const fs::path path = locate(model);
  const Checkpoint base = discover_base(path, choices);
  if (side_file(base, config_name) == nullptr) {
    throw Error(fmt::format("the base {} has no {}", path.string(), config_name),
                {.where = model.origin(), .works = "a Hugging Face folder or name, or a config.json"});
  }
  std::erase_if(checkpoint.side_files, [&](const SideFile& own) { return side_file(base, own.name) != nullptr; });
  for (SideFile side : base.side_files) {
    side.source = path_of(base, side);
    checkpoint.side_files.push_back(std::move(side));
  }
}

/// A comparison can do with the config of what it compares with.
Data config_beside(const Data& other) {
  if (other.is_null()) return {};
  const fs::path file = locate(other) / config_name;
  return fs::is_regular_file(file) ? read_json_file(file) : Data();
}

}  // namespace

Input::Input(const Context& context, std::string_view key, ReadOptions options)
    : context_(context), options_(options), state_(std::make_shared<TrainingState>()) {
  const Data& model = context.settings[key];
  if (model.is_null())
    throw Error("no model is given", {.works = "name one after the command, or set `model` in the job file"});
  label_ = model.text("name");
  is_output_ = model.flag("is_output");
  path_ = locate(model);
  Discovered found = discover(context.registry, path_, file_choices(context.settings));
  format_ = found.format;
  settle_extents(found.checkpoint);
  if (!found.note.empty()) context.work.note(found.note);
  // A lone file may have its output beside it.
  context.originals.add_place(found.checkpoint.plan ? found.checkpoint.folder : path_);
  add_files(found.checkpoint, context.originals);
  prepare(key, found.checkpoint);
  add_files(found.checkpoint, context.originals);
  open_ = std::make_shared<const OpenCheckpoint>(std::move(found.checkpoint));
  if (!compares_replicas(context.settings["replicas"])) options_.compare_replicas = false;
  for (const StoredTensor& tensor : checkpoint().tensors)
    sources_.push_back(std::make_shared<const StoredSource>(open_, tensor, options_));
}

void Input::prepare(std::string_view key, Checkpoint& checkpoint) {
  const Data& settings = context_.settings;
  const auto say = [&](const std::string& note) {
    if (!note.empty()) context_.work.note(note);
  };
  // The settings that say how to read are for the job's own models, and not for what one of its steps wrote.
  const bool is_subject = (key == "model" || key == "against") && !is_output_;
  const auto setting = [&](const char* name) { return is_subject ? settings[name] : Data(); };
  const bool is_alone = !settings.has("against") && !settings.has("steps");

  *state_ = take_training_state(checkpoint, setting("state"), is_alone);
  if (!state_->model_path.empty() && !checkpoint.plan)
    say(fmt::format("the model is the state `{}`", dotted(state_->model_path)));
  if (!checkpoint.plan) say(strip_wrappers(checkpoint, *state_));
  find_owners(checkpoint, *state_);
  // An adapter's base is the weights that it goes with.
  const bool has_base = !setting("base").is_null() && side_file(checkpoint, adapter_config_name) == nullptr;
  const Data own_config = checkpoint.provenance || has_base || settings.has("names") ? config_of(checkpoint) : Data();
  if (has_base) take_side_files(setting("base"), file_choices(settings), checkpoint);

  const Data names = checkpoint.provenance || is_alone ? setting("names") : Data();
  const auto apply_naming = [&] {
    if (checkpoint.plan || (!checkpoint.provenance && !has_base && names.is_null())) return;
    translation_ =
        translate(context_.registry,
                  {.chosen = names,
                   .own_config = own_config,
                   .base_config = has_base ? config_of(checkpoint) : Data(),
                   .spare_config = [&] { return config_beside(settings[key == "model" ? "against" : "model"]); },
                   .allowed_keys = settings["allow_key"].as_texts()},
                  checkpoint, *state_);
  };
  apply_naming();
  rename_tensors(checkpoint, *state_, setting("rename"), !settings.has("against") && key == "model");
  if (translation_.naming.empty() && settings.has("rename")) apply_naming();
  for (const std::string& note : translation_.notes) say(note);
  if (!translation_.derived_config.is_null()) {
    const std::string text = translation_.derived_config.json(2) + "\n";
    std::erase_if(checkpoint.side_files, [](const SideFile& side) { return side.name == config_name; });
    checkpoint.side_files.push_back(
        {.name = std::string(config_name), .size_bytes = std::ssize(text), .literal = text});
  }
}

std::vector<std::shared_ptr<const StoredSource>> Input::training_sources() const {
  std::vector<std::shared_ptr<const StoredSource>> sources;
  for (const auto& [tensor, entry, owner] : state_->items) {
    if (!entry.problem.empty()) {
      throw Error(fmt::format("cannot read the training state {}", tensor.name),
                  {.cause = entry.problem, .works = "--weights-only leaves it out"});
    }
    sources.push_back(std::make_shared<const StoredSource>(open_, tensor, options_));
  }
  return sources;
}

Data Input::config() const {
  if (!checkpoint().files.empty() || checkpoint().plan || !fs::is_regular_file(path_)) return config_of(checkpoint());
  Data config = read_json_file(path_);
  config.as_table();
  return config;
}

std::string Input::absence() const {
  if (checkpoint().absent.empty()) return {};
  std::vector<std::string> names;
  std::set<std::int64_t> ranks;
  for (const StoredFile& file : checkpoint().absent) {
    names.push_back(file.name);
    if (file.rank) ranks.insert(*file.rank);
  }
  const std::string which = ranks.empty() ? ""
                                          : fmt::format(" ({} {})", ranks.size() == 1 ? "rank" : "ranks",
                                                        number_ranges(Shape(ranks.begin(), ranks.end())));
  const auto short_one = std::ranges::find_if(
      checkpoint().tensors, [](const StoredTensor& tensor) { return coverage_of(tensor).gap.has_value(); });
  return fmt::format(
      "{} {} missing{}{}", some_of(names, 8), names.size() == 1 ? "is" : "are", which,
      short_one == checkpoint().tensors.end() ? "" : fmt::format(", so {} is not whole", short_one->name));
}

void Input::require_weights() const {
  if (const std::string missing = absence(); !missing.empty()) {
    throw Error(fmt::format("{} is incomplete", label_),
                {.cause = missing,
                 .works = checkpoint().plan ? "copy the files here, or write them again with --only-ranks"
                                            : "copy the files here"});
  }
  if (!checkpoint().tensors.empty()) return;
  const std::string download = download_command_for(checkpoint().folder);
  throw Error(fmt::format("{} has no weights that a loaded plugin reads", label_),
              {.cause = join(checkpoint().notes, "; "),
               .works = download.empty() ? "a folder with .safetensors files; `plan` and `inspect` need only the config"
                                         : download});
}

}  // namespace shardwright
