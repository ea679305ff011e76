#include "job/input.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "checkpoint/dropping.hpp"
#include "checkpoint/namings/renaming.hpp"
#include "checkpoint/native/native.hpp"
#include "checkpoint/side_files.hpp"
#include "checkpoint/source_identity.hpp"
#include "checkpoint/tensors.hpp"
#include "job/adapters.hpp"
#include "job/packed_drops.hpp"
#include "model/precision.hpp"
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

Location locate(const Context& context, const Data& model) {
  const Location base = typed_location(context.registry, model.text("base"));
  if (const std::string name = model.text("name"); base.is_local() && scheme_of(name).empty()) {
    const fs::path typed = typed_path(name, base.path());
    if (const fs::path old = typed.empty() || fs::exists(typed) ? fs::path() : displaced_output(typed); !old.empty()) {
      throw Error(fmt::format("cannot find the model {}", typed.string()),
                  {.cause = fmt::format("a job was killed while it replaced it, and it is whole in {}", old.string()),
                   .works = "move it back, or run that job again"});
    }
  }
  return context.ask<Finder>().locate(context.registry, model.text("name"), base, model.origin());
}

/// The base's weights are never opened, so a config and a tokenizer alone will do.
StateDict base_files(const Context& context, const Data& model, bool needs_config) {
  const Location path = locate(context, model);
  StateDict base = files_of(context.ask<Finder>().discover_base(path, file_choices(context.settings)));
  base.config = read_json(base, config_name);
  if (base.config.is_null() && needs_config) {
    throw Error(fmt::format("the base {} has no {}", path.string(), config_name),
                {.where = model.origin(), .works = "a model's folder or name, or a config.json"});
  }
  return base;
}

/// A comparison can do with the config of what it compares with.
Data config_beside(const Context& context, const Data& other) {
  if (other.is_null()) return {};
  const Location file = locate(context, other) / config_name;
  return is_regular_file(file) ? read_json_file(file) : Data();
}

}  // namespace

Input::Input(const Context& context, std::string_view key, ReadOptions options) : context_(context), key_(key) {
  const Data& model = context.settings[key];
  if (model.is_null())
    throw Error("no model is given", {.works = "name one after the command, or set `model` in the job file"});
  label_ = model.text("name");
  is_output_ = model.flag("is_output");
  path_ = locate(context, model);
  Discovered found = context.ask<Finder>().discover(context.registry, path_, file_choices(context.settings));
  format_ = found.format;
  settle_extents(found.checkpoint);
  if (!found.note.empty()) context.work.note(found.note);
  // A lone file may have its output beside it.
  context.originals.add_place(found.checkpoint.plan ? found.checkpoint.folder : path_);
  watch_weights(context.originals, found.checkpoint, format_, key_ == "model");
  checkpoint_ = &found.checkpoint;
  open_files(options);
  unwrap(found.checkpoint, options);
  // An adapter's tensors have the names that its config knows, and are not what a model's config describes.
  const bool is_model = parted_.content != Parted::Content::adapter && !is_live();
  if (is_model) {
    name_tensors(found.checkpoint);
  } else {
    rename_tensors(found.checkpoint, training_, setting("rename"), false);
    opened_.account.add(found.checkpoint.account);
  }
  const auto open = std::make_shared<OpenCheckpoint>(std::move(found.checkpoint));
  if (open->checkpoint.plan) stored_plan_ = &*open->checkpoint.plan;
  open_ = open;
  checkpoint_ = &open_->checkpoint;
  if (!compares_replicas(context.settings["replicas"])) options.compare_replicas = false;
  open_tensors(options);
  if (is_model) context.ask<ModelLibrary>().conform(*this, state_);
  if (holds_adapter()) {
    adapter_.reset(new Input(*this, std::move(parted_.adapter), options));
    sources_.insert(sources_.end(), adapter_->sources_.begin(), adapter_->sources_.end());
  }
  const bool takes_adapter = (key_ == "model" || key_ == "against") && is_model && !is_adapter();
  if (takes_adapter && adapter() != nullptr) fit_to(*adapter());
}

Input::Input(const Context& context, std::string label, StateDict held)
    : context_(context), label_(std::move(label)), own_config_(held.config), opened_(held), state_(std::move(held)) {
  open_ = std::make_shared<const OpenCheckpoint>(Checkpoint{});
  checkpoint_ = &open_->checkpoint;
}

void Input::fit_to(const Input& adapter) { fit_base(state_, context_, *this, adapter); }

const Data& Input::setting(std::string_view name) const {
  static const Data none;
  if (is_output_) return context_.settings[key_]["settings"][name];
  if (key_ != "model" && key_ != "against") return none;
  // A run that is to be stored like a release was trained from it, unless the user names another base.
  return context_.settings[name == "base" && !context_.settings.has("base") ? "like" : name];
}

bool Input::is_dropped(const std::string& name) const {
  return shardwright::is_dropped(context_.registry, context_.settings["drop"].as_texts(), name);
}

bool Input::is_config(const SideFile& side) const {
  return side.name == config_name || side.name == context_.ask<AdapterFormat>().config_file();
}

void Input::add_originals(const StateDict& state) const {
  for (const SideFile& side : state.files) {
    if (!side.literal.empty()) continue;
    is_config(side) ? context_.originals.add_watched(side.source) : context_.originals.add_copied(side.source);
  }
}

void Input::open_files(const ReadOptions& options) {
  const Checkpoint& checkpoint = *checkpoint_;
  const ModelLibrary& library = context_.ask<ModelLibrary>();
  // A config may be written anew, so copying would not find its damage.
  for (const SideFile& side : checkpoint.side_files) {
    if (!options.throw_on_damage || !side.checksum || !is_config(side)) continue;
    const std::uint64_t checksum = stream_side_file(checkpoint, side, [](auto... /*stretch*/) {});
    if (const std::string problem = side_file_problem(checkpoint, side, checksum); !problem.empty())
      throw Error(problem);
  }
  opened_ = files_of(checkpoint);
  add_originals(opened_);
  // An adapter's base is the weights that it goes with.
  has_base_ = !setting("base").is_null() && !is_adapter();
  try {
    const bool is_lone_config = checkpoint.files.empty() && !checkpoint.plan && is_regular_file(path_);
    own_config_ = is_lone_config ? read_json_file(path_) : read_json(opened_, config_name);
    own_config_.as_table();
  } catch (const Error&) {
    if (checkpoint.provenance || has_base_ || !setting("set").is_null() || !setting("names").is_null()) throw;
    config_problem_ = std::current_exception();
    own_config_ = {};
  }
  opened_.config = own_config_;
  if (has_base_) {
    const StateDict base = base_files(context_, setting("base"), own_config_.is_null());
    add_originals(base);
    has_base_config_ = library.fill_from_base(opened_, base);
  }
  if (!opened_.config.is_null()) library.set_keys(opened_, setting("set"));
}

StateDict Input::base_tensors() const {
  if (!has_base_) return {};
  StateDict base;
  try {
    Discovered found = context_.ask<Finder>().discover(context_.registry, locate(context_, setting("base")), {});
    for (StoredTensor& tensor : found.checkpoint.tensors)
      base.tensors.push_back({std::move(tensor.name), tensor.dtype, std::move(tensor.shape)});
  } catch (const Error&) {
    return {};  // A base need not have weights, and its clone may have only pointers to them.
  }
  return base;
}

void Input::unwrap(Checkpoint& checkpoint, const ReadOptions& options) {
  const bool is_alone = !context_.settings.has("against") && !context_.settings.has("steps");
  Account found = std::exchange(checkpoint.account, {});
  training_ = restore_entries(checkpoint);
  context_.ask<ModelLibrary>().unwrap(*this, is_alone, checkpoint, training_);
  if (!training_.model_path.empty() && !checkpoint.plan)
    context_.work.note(fmt::format("the model is the state `{}`", dotted(training_.model_path)));
  part(checkpoint);
  if (parted_.content == Parted::Content::unchanged) return;
  // It has other files now, and an adapter takes none from a base.
  found.add(checkpoint.account);
  checkpoint.account = std::move(found);
  has_base_config_ = false;
  open_files(options);
  checkpoint.account = {};
}

void Input::name_tensors(Checkpoint& checkpoint) {
  const Data& settings = context_.settings;
  const ModelLibrary& library = context_.ask<ModelLibrary>();
  const bool is_alone = !settings.has("against") && !settings.has("steps");
  const Data names = checkpoint.provenance || is_alone ? setting("names") : Data();
  const auto apply_naming = [&] {
    if (checkpoint.plan || (!checkpoint.provenance && !has_base_ && names.is_null())) return;
    translation_ = translate(
        context_.registry,
        {.chosen = names,
         .own_config = has_base_config_ ? Data() : opened_.config,
         .base_config = has_base_config_ ? opened_.config : Data(),
         .overrides = setting("set"),
         .spare_config = [&] { return config_beside(context_, settings[key_ == "model" ? "against" : "model"]); },
         .allowed_keys = settings["allow_key"].as_texts()},
        checkpoint, training_);
  };
  apply_naming();
  rename_tensors(checkpoint, training_, setting("rename"), !settings.has("against") && key_ == "model");
  const bool is_moved = checkpoint.provenance && !is_hosts_output(checkpoint) && translation_.naming.empty() &&
                        names != Data(stored_names) && !settings.has("rename") &&
                        library.strip_outer_model(*this, checkpoint, training_);
  if (translation_.naming.empty() && (is_moved || settings.has("rename"))) apply_naming();
  for (const std::string& note : translation_.notes) context_.work.note(note);
  opened_.account.add(checkpoint.account);

  if (!translation_.derived_config.is_null()) {
    StateDict derived;
    derived.config = translation_.derived_config;
    library.set_keys(derived, setting("set"));
    Data config = std::move(derived.config);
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
  sources_.reserve(checkpoint().tensors.size() + training_.items.size());
  for (const StoredTensor& tensor : checkpoint().tensors) source_of(tensor);
  is_unlisted_ = !translation_.recover && setting("drop").is_null();
  if (!is_unlisted_) list_stored(opened_);
  if (translation_.recover) translation_.recover(opened_);
  for (const TrainingState::Item& item : training_.items) {
    StateDict::Tensor& tensor = opened_.tensors.emplace_back(StateDict::Tensor{
        item.tensor.name, item.tensor.dtype, item.tensor.shape, nullptr, item.entry, !item.is_weight, item.owner});
    try {
      if (item.entry.problem.empty()) tensor.source = source_of(item.tensor);
    } catch (const Error& problem) {
      tensor.entry->problem = problem.what();  // Only work that needs it fails.
    }
    if (item.is_weight && !tensor.source &&
        !shardwright::is_dropped(context_.registry, setting("drop").as_texts(), tensor.name)) {
      throw Error(fmt::format("cannot read {}", tensor.name),
                  {.cause = tensor.entry->problem, .works = "--drop " + tensor.name});
    }
  }
  if (!setting("drop").is_null()) {
    const StateDict before = opened_;
    drop_tensors(opened_, setting("drop").as_texts());
    require_whole_weights(*this, before);
  }
  state_ = opened_;
  if (is_unlisted_) list_stored(state_);
}

void Input::list_stored(StateDict& state) const {
  const std::vector<StoredTensor>& stored = checkpoint().tensors;
  std::vector<StateDict::Tensor> all;
  all.reserve(stored.size() + state.tensors.size());
  for (std::size_t t = 0; t < stored.size(); ++t)
    all.push_back({stored[t].name, stored[t].dtype, stored[t].shape, sources_[t]});
  std::ranges::move(state.tensors, std::back_inserter(all));
  state.tensors = std::move(all);
}

const StateDict& Input::opened() const {
  if (std::exchange(is_unlisted_, false)) list_stored(opened_);
  return opened_;
}

void Input::release_tensors(const Model& model) {
  for (StateDict* state : {&opened_, &state_}) {
    std::erase_if(state->tensors, [](const StateDict::Tensor& tensor) { return !tensor.is_training_state; });
    state->tensors.shrink_to_fit();
  }
  if (stored_plan_ == nullptr) return;
  std::erase_if(stored_plan_->tensors,
                [&](const PlannedTensor& tensor) { return !model.undescribed.contains(tensor.name); });
  stored_plan_->tensors.shrink_to_fit();
}

Data Input::config() const {
  if (config_problem_) std::rethrow_exception(config_problem_);
  return state_.config;
}

std::set<std::string> Input::precise_tensors() const {
  return shardwright::precise_tensors(context_.registry, likely_family(state_.config), state_.config,
                                      parameters_of(state_));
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

void Input::require_convertible() const {
  require_parted();
  if (translation_.refusal.empty()) return;
  throw Error(fmt::format("cannot convert {}", label_), {.cause = translation_.refusal, .works = translation_.remedy});
}

void Input::require_weights() const {
  if (const std::string missing = absence(); !missing.empty()) {
    throw Error(fmt::format("{} is incomplete", label_),
                {.cause = missing,
                 .works = checkpoint().plan ? "copy the files here, or write them again with `split --only-ranks`"
                                            : "copy the files here"});
  }
  if (!checkpoint().tensors.empty()) return context_.ask<Auditor>().require_values(*this);
  const std::string download = context_.ask<Finder>().download_command(checkpoint().folder);
  throw Error(fmt::format("{} has no weights that a loaded plugin reads", label_),
              {.cause = join(checkpoint().notes, "; "),
               .works = download.empty() ? "a folder with .safetensors files; `plan` and `inspect` need only the config"
                                         : download});
}

}  // namespace shardwright
