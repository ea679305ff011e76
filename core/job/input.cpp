#include "job/input.hpp"

#include <fmt/format.h>

#include "base/parse.hpp"
#include "base/text.hpp"
#include "checkpoint/config_keys.hpp"
#include "checkpoint/dropping.hpp"
#include "checkpoint/filling.hpp"
#include "checkpoint/folders/discovery.hpp"
#include "checkpoint/folders/hub_cache.hpp"
#include "checkpoint/json_files.hpp"
#include "checkpoint/namings/renaming.hpp"
#include "checkpoint/side_files.hpp"
#include "checkpoint/tensors.hpp"
#include "job/adapters.hpp"
#include "job/completeness.hpp"
#include "model/conventions.hpp"
#include "model/family.hpp"
#include "model/precision.hpp"
#include "model/reading.hpp"
#include "model/tree.hpp"
#include "storage/staging.hpp"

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

void add_files(const StateDict& state, Originals& originals) {
  for (const SideFile& side : state.files) {
    const bool is_config = side.name == config_name || side.name == adapter_config_name;
    if (side.literal.empty()) is_config ? originals.add_watched(side.source) : originals.add_copied(side.source);
  }
}

/// The base's weights are never opened, so a config and a tokenizer alone will do.
StateDict base_files(const Data& model, const FileChoices& choices, bool needs_config) {
  const fs::path path = locate(model);
  StateDict base = files_of(discover_base(path, choices));
  base.config = read_json(base, config_name);
  if (base.config.is_null() && needs_config) {
    throw Error(fmt::format("the base {} has no {}", path.string(), config_name),
                {.where = model.origin(), .works = "a Hugging Face folder or name, or a config.json"});
  }
  return base;
}

/// The names that a family gives a model's tensors, in its order. Empty if it cannot tell.
std::vector<std::string> names_in_family(const Registry& registry, const std::string& family, const Data& config) {
  std::vector<std::string> names;
  try {
    if (family.empty() || config.is_null()) return names;
    const Data language = language_config(registry, config);
    // The family knows only the language model, and not where in the larger one that lies.
    if (language.flag(nested_key)) return names;
    walk("", *registry.get<Family>(family).sketch(registry, language),
         [&](const std::string& path, const NodePtr& node) {
           if (node_as<Parameter>(*node) != nullptr) names.push_back(path);
           return true;
         });
  } catch (const Error&) {
    names.clear();
  }
  return names;
}

/// What the library may call the body of a model, beside its head.
std::vector<std::string> body_names(const Registry& registry, const Data& config) {
  std::vector<std::string> names = Conventions::all_in(registry)["bodies"].as_texts();
  if (config["model_type"].is_text()) names.push_back(config.text("model_type"));
  return names;
}

/// A comparison can do with the config of what it compares with.
Data config_beside(const Data& other) {
  if (other.is_null()) return {};
  const fs::path file = locate(other) / config_name;
  return fs::is_regular_file(file) ? read_json_file(file) : Data();
}

}  // namespace

Input::Input(const Context& context, std::string_view key, ReadOptions options) : context_(context), key_(key) {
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
  for (const StoredFile& file : found.checkpoint.files)
    context.originals.add_watched(found.checkpoint.folder / file.name);
  open_files(found.checkpoint, options);
  name_tensors(found.checkpoint);
  open_ = std::make_shared<const OpenCheckpoint>(std::move(found.checkpoint));
  if (!compares_replicas(context.settings["replicas"])) options.compare_replicas = false;
  open_tensors(options);
  take_steps();
}

const Data& Input::setting(std::string_view name) const {
  static const Data none;
  if (is_output_) return context_.settings[key_]["settings"][name];
  return key_ == "model" || key_ == "against" ? context_.settings[name] : none;
}

void Input::open_files(const Checkpoint& checkpoint, const ReadOptions& options) {
  // These two are parsed, and may be written anew, so copying would not find their damage.
  for (const SideFile& side : checkpoint.side_files) {
    if (!options.throw_on_damage || !side.checksum || (side.name != config_name && side.name != adapter_config_name))
      continue;
    const std::uint64_t checksum = stream_side_file(checkpoint, side, [](auto... /*stretch*/) {});
    if (const std::string problem = side_file_problem(checkpoint, side, checksum); !problem.empty())
      throw Error(problem);
  }
  opened_ = files_of(checkpoint);
  add_files(opened_, context_.originals);
  // An adapter's base is the weights that it goes with.
  has_base_ = !setting("base").is_null() && !is_adapter(checkpoint);
  try {
    const bool is_lone_config = checkpoint.files.empty() && !checkpoint.plan && fs::is_regular_file(path_);
    own_config_ = is_lone_config ? read_json_file(path_) : read_json(opened_, config_name);
    own_config_.as_table();
  } catch (const Error&) {
    if (checkpoint.provenance || has_base_ || !setting("set").is_null() || !setting("names").is_null()) throw;
    config_problem_ = std::current_exception();
    own_config_ = {};
  }
  opened_.config = own_config_;
  if (has_base_) {
    const StateDict base = base_files(setting("base"), file_choices(context_.settings), own_config_.is_null());
    add_files(base, context_.originals);
    has_base_config_ = fill_from_base(opened_, base);
  }
  if (!opened_.config.is_null()) replace_config(opened_, overridden(opened_.config, setting("set")), "as --set says");
}

StoredParameters Input::base_tensors() const {
  if (!has_base_) return {};
  StateDict base;
  try {
    for (StoredTensor& tensor : discover(context_.registry, locate(setting("base")), {}).checkpoint.tensors)
      base.tensors.push_back({std::move(tensor.name), tensor.dtype, std::move(tensor.shape)});
  } catch (const Error&) {
    return {};  // A base need not have weights, and its clone may have only pointers to them.
  }
  return parameters_of(base);
}

std::vector<std::string> Input::expected_names(const Checkpoint& checkpoint) const {
  const Registry& registry = context_.registry;
  std::vector<std::string> names = names_in_family(registry, likely_family(opened_.config, checkpoint), opened_.config);
  if (!names.empty()) return names;
  const StoredParameters base = base_tensors();
  if (const std::string table = vocabulary_of(registry, {}, opened_.config, base).table; !table.empty())
    names.push_back(table);
  for (const auto& entry : base) names.push_back(entry.first);
  if (!names.empty() || training_.model_path != Data::List(1, "state_dict")) return names;
  // Lightning saves its own module, of which the model is one member.
  StateDict own;
  for (const StoredTensor& tensor : checkpoint.tensors)
    own.tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
  const std::vector<std::string> table =
      split(vocabulary_of(registry, {}, opened_.config, parameters_of(own)).table, '.');
  const auto is_inside = [&](const StateDict::Tensor& tensor) { return tensor.name.starts_with(table[0] + "."); };
  if (table.size() > 3 && contains(body_names(registry, opened_.config), table[1]) &&
      std::ranges::all_of(own.tensors, is_inside))
    names.push_back(join({table.begin() + 1, table.end()}, "."));
  return names;
}

void Input::name_tensors(Checkpoint& checkpoint) {
  const Data& settings = context_.settings;
  const bool is_alone = !settings.has("against") && !settings.has("steps");
  checkpoint.account = {};
  training_ = take_training_state(checkpoint, setting("state"), is_alone);
  if (!training_.model_path.empty() && !checkpoint.plan)
    context_.work.note(fmt::format("the model is the state `{}`", dotted(training_.model_path)));
  find_owners(checkpoint, training_);
  const auto expected = [&] { return expected_names(checkpoint); };
  // What Shardwright wrote has had its wrappers removed, so any that is left is the model's own.
  const bool is_our_output = checkpoint.plan || std::ranges::any_of(checkpoint.files, [](const StoredFile& file) {
                               return file.job.has_value();
                             });
  if (!is_our_output) strip_wrappers(checkpoint, training_, expected);

  const Data names = checkpoint.provenance || is_alone ? setting("names") : Data();
  const auto apply_naming = [&] {
    if (checkpoint.plan || (!checkpoint.provenance && !has_base_ && names.is_null())) return;
    translation_ =
        translate(context_.registry,
                  {.chosen = names,
                   .own_config = has_base_config_ ? Data() : opened_.config,
                   .base_config = has_base_config_ ? opened_.config : Data(),
                   .overrides = setting("set"),
                   .spare_config = [&] { return config_beside(settings[key_ == "model" ? "against" : "model"]); },
                   .allowed_keys = settings["allow_key"].as_texts()},
                  checkpoint, training_);
  };
  apply_naming();
  rename_tensors(checkpoint, training_, setting("rename"), !settings.has("against") && key_ == "model");
  const bool is_moved =
      checkpoint.provenance && !is_our_output && translation_.naming.empty() && names != Data(stored_names) &&
      !settings.has("rename") &&
      strip_outer_model(checkpoint, training_, expected, body_names(context_.registry, opened_.config));
  if (translation_.naming.empty() && (is_moved || settings.has("rename"))) apply_naming();
  for (const std::string& note : translation_.notes) context_.work.note(note);
  opened_.account.add(checkpoint.account);

  if (!translation_.derived_config.is_null()) {
    Data config = overridden(translation_.derived_config, setting("set"));
    if (opened_.config.is_null()) {
      opened_.account.change(std::string(config_name), "derived from the stored arguments");
      opened_.config = std::move(config);
      opened_.config.set_origin("the config derived from the stored arguments");
    } else {
      // The naming has already listed each key.
      config.set_origin(opened_.config.origin());
      opened_.config = std::move(config);
      remove_file(opened_, config_name);
    }
  }
  if (opened_.config.is_null() && !setting("set").is_null() && is_alone)
    throw Error(fmt::format("{} has no {} whose keys --set could change", label_, config_name),
                {.works = "--base MODEL"});
}

void Input::open_tensors(ReadOptions options) {
  opened_.metadata = checkpoint().metadata;
  const auto source_of = [&](const StoredTensor& tensor) {
    return sources_.emplace_back(std::make_shared<const StoredSource>(open_, tensor, options));
  };
  for (const StoredTensor& tensor : checkpoint().tensors)
    opened_.tensors.push_back({tensor.name, tensor.dtype, tensor.shape, source_of(tensor)});
  for (const TrainingState::Item& item : training_.items) {
    StateDict::Tensor& tensor = opened_.tensors.emplace_back(StateDict::Tensor{
        item.tensor.name, item.tensor.dtype, item.tensor.shape, nullptr, item.entry, !item.is_weight, item.owner});
    try {
      if (item.entry.problem.empty()) tensor.source = source_of(item.tensor);
    } catch (const Error& problem) {
      tensor.entry->problem = problem.what();  // Only work that needs it fails.
    }
    if (item.is_weight && !tensor.source && !is_dropped(setting("drop").as_texts(), tensor.name)) {
      throw Error(fmt::format("cannot read {}", tensor.name),
                  {.cause = tensor.entry->problem, .works = "--drop " + tensor.name});
    }
  }
  drop_tensors(opened_, setting("drop").as_texts());
}

Data Input::config() const {
  if (config_problem_) std::rethrow_exception(config_problem_);
  return state_.config;
}

Vocabulary Input::vocabulary(const StateDict& state) const {
  return vocabulary_of(context_.registry, likely_family(state.config, checkpoint()), state.config,
                       parameters_of(state));
}

std::set<std::string> Input::precise_tensors() const {
  return shardwright::precise_tensors(context_.registry, likely_family(state_.config, checkpoint()), state_.config,
                                      parameters_of(state_));
}

const Input* Input::adapter() const {
  if (adapter_ || !context_.settings.has("adapter") || is_output_) return adapter_.get();
  auto opened = std::make_unique<const Input>(context_, "adapter");
  if (!opened->checkpoint().tensors.empty()) opened->require_weights();
  refuse_live_adapter(*opened);
  require_revision(context_.settings[key_], *this, *opened);
  adapter_ = std::move(opened);
  return adapter_.get();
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
                 .works = checkpoint().plan ? "copy the files here, or write them again with `split --only-ranks`"
                                            : "copy the files here"});
  }
  if (!checkpoint().tensors.empty()) return require_gathered(*this);
  const std::string download = download_command_for(checkpoint().folder);
  throw Error(fmt::format("{} has no weights that a loaded plugin reads", label_),
              {.cause = join(checkpoint().notes, "; "),
               .works = download.empty() ? "a folder with .safetensors files; `plan` and `inspect` need only the config"
                                         : download});
}

}  // namespace shardwright
