// The adapter of an input: one that lies in its own files, or the one that the job names.

#include <fmt/format.h>

#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

#include "checkpoint/native/native.hpp"
#include "checkpoint/tensors.hpp"
#include "job/adapters.hpp"
#include "job/arranging.hpp"
#include "job/input.hpp"

namespace shardwright {
namespace {

/// A trainer may have loaded the weight in a narrower dtype, and a release may have been rounded from it.
bool is_same_weight(const Parameter& a, const Parameter& b, Work& work) {
  const auto is_rounded = [&](const Parameter& one, const Parameter& from) {
    const auto rounded = one.dtype == from.dtype ? from.source : cast(from, one.dtype)->source;
    return have_equal_values({one.name, one.dtype, one.shape(), one.source},
                             {one.name, one.dtype, one.shape(), rounded}, work);
  };
  return a.shape() == b.shape() && (bits_of(a.dtype) < bits_of(b.dtype) ? is_rounded(a, b) : is_rounded(b, a));
}

/// A trainer may also have widened again what it loaded in a narrower dtype.
bool is_loaded_from(const Parameter& base, const Parameter& held, Work& work) {
  return is_same_weight(base, held, work) ||
         (held.dtype == DType::f32 && is_convertible(base.dtype) && base.dtype != DType::bf16 &&
          is_same_weight(*cast(*cast(base, DType::bf16), DType::f32), held, work));
}

bool are_comparable(const Parameter& a, const Parameter& b) {
  return a.dtype == b.dtype || (is_convertible(a.dtype) && is_convertible(b.dtype));
}

StateDict state_of(Checkpoint checkpoint) {
  const auto open = std::make_shared<const OpenCheckpoint>(std::move(checkpoint));
  StateDict state = files_of(open->checkpoint);
  for (const StoredTensor& tensor : open->checkpoint.tensors) {
    state.tensors.push_back(
        {tensor.name, tensor.dtype, tensor.shape, std::make_shared<const StoredSource>(open, tensor, ReadOptions())});
  }
  return state;
}

/// See AdapterChoices::compare.
std::map<std::string, bool> compare_with_base(const Context& context, Checkpoint run, const Location& path) {
  StateDict base;
  try {
    Discovered found = context.ask<Finder>().discover(context.registry, path, {});
    if (found.checkpoint.tensors.empty() || !found.checkpoint.absent.empty() || !run.absent.empty()) return {};
    settle_extents(found.checkpoint);
    base = state_of(std::move(found.checkpoint));
    base.config = read_json(base, config_name);
  } catch (const Cancelled&) {
    throw;
  } catch (const Error&) {
    return {};  // A base need not have weights, and its clone may have only pointers to them.
  }
  StateDict held = state_of(std::move(run));
  held.config = base.config;
  arrange_like(context, base, held);
  const StoredParameters theirs = parameters_of(base);
  std::map<std::string, bool> is_same;
  for (const auto& [name, own] : parameters_of(held)) {
    const auto other = theirs.find(name);
    if (other != theirs.end() && are_comparable(*other->second, *own))
      is_same[name] = is_loaded_from(*other->second, *own, context.work);
  }
  return is_same;
}

/// Only the trainer's own formats are resumed from. A native folder is cut by the model's family, in order to be run.
bool writes_for_resuming(const Context& context) {
  const Data& output = context.settings["output"];
  const Data& name = output["format"];
  if (name.is_null() || name == Data(native_format) || output.has("names") || context.settings.has("against") ||
      context.settings.flag("weights_only"))
    return false;
  const auto& format = context.registry.get<Format>(name.as_text(), name.origin());
  return format.holds_training_state() && format.naming().empty();
}

}  // namespace

Input::Input(const Input& whole, Checkpoint adapter, ReadOptions options)
    : context_(whole.context_), key_("adapter"), label_(whole.label_), path_(whole.path_), format_(whole.format_) {
  // The two share the open files and what has been verified of them. A source may outlive both.
  const auto held = std::make_shared<const std::pair<decltype(open_), Checkpoint>>(whole.open_, std::move(adapter));
  open_ = {held, held->first.get()};
  checkpoint_ = &held->second;
  opened_ = files_of(checkpoint());
  if (whole.key_ == "adapter") {
    // The run's tokenizer goes with its adapter to the other model.
    opened_.files.insert(opened_.files.end(), whole.opened_.files.begin(), whole.opened_.files.end());
    opened_.config = whole.own_config_;
    opened_.account = whole.opened_.account;
  }
  open_tensors(options);
}

AdapterChoices Input::adapter_choices() const {
  const Data& settings = context_.settings;
  const bool has_other = settings.has("adapter") && !is_output_;
  AdapterChoices choices;
  if (has_other ? key_ == "adapter" : key_ == "model" || key_ == "against") {
    choices = {settings.flag("adapter_only") ? AdapterUse::alone : AdapterUse::fold, settings["adapter_config"],
               settings["adapter_alpha"], settings["adapter_name"]};
  }
  if (has_other && settings.flag("adapter_only"))
    throw Error("--adapter and --adapter-only do not go together", {.works = "the run as the model, and no --adapter"});
  const auto is_training = [](const TrainingState::Item& item) { return !item.is_weight; };
  if (key_ == "adapter") {
    choices.use = AdapterUse::lend;
  } else if (setting("names") == Data(stored_names)) {
    choices.use = AdapterUse::as_stored;
  } else if (choices.use == AdapterUse::fold && key_ == "model" && !is_output_ && !is_repacked() &&
             std::ranges::any_of(training_.items, is_training) && writes_for_resuming(context_)) {
    choices.use = AdapterUse::resume;
  }
  return choices;
}

void Input::part(Checkpoint& checkpoint) {
  AdapterChoices choices = adapter_choices();
  choices.compare = [&](const Location& base, std::vector<StoredTensor> tensors) {
    Checkpoint run = checkpoint;
    run.tensors = std::move(tensors);
    return compare_with_base(context_, std::move(run), base);
  };
  try {
    parted_ = context_.ask<AdapterFormat>().part(*this, choices, checkpoint, training_);
  } catch (const Cancelled&) {
    throw;
  } catch (const Error&) {
    parting_problem_ = std::current_exception();
    parted_.content = Parted::Content::live;
  }
  for (const Location& file : parted_.sources) context_.originals.add_watched(file);
  const bool is_only_input =
      key_ == "model" && !is_output_ && !context_.settings.has("against") && !context_.settings.has("steps");
  if (choices.are_given() && is_only_input && parted_.content == Parted::Content::unchanged && !is_adapter()) {
    throw Error(fmt::format("{} holds no adapter", label_),
                {.works = "no --adapter-only, --adapter-config, --adapter-alpha or --adapter-name"});
  }
}

void Input::require_parted() const {
  if (parting_problem_) std::rethrow_exception(parting_problem_);
}

const Input* Input::adapter() const {
  const bool is_named = context_.settings.has("adapter") && !is_output_ && key_ != "adapter";
  if (is_named && (holds_adapter() || is_live())) {
    throw Error(fmt::format("{} holds an adapter itself, so it cannot take another", label_),
                {.works = "no --adapter, to fold its own; the result can take another"});
  }
  if (!is_named) return adapter_.get();
  if (!adapter_) {
    auto opened = std::make_unique<const Input>(context_, "adapter");
    opened->require_parted();
    if (!opened->checkpoint().tensors.empty()) opened->require_weights();
    const Input& own = opened->holds_adapter() ? *opened->adapter_ : *opened;
    context_.ask<AdapterFormat>().require_loadable(own);
    require_revision(context_, context_.settings[key_], *this, own);
    // What is compared with the base may have the adapter folded in already.
    if (opened->holds_adapter() && (key_ == "against" || !context_.settings.has("against")))
      require_frozen_base(*opened);
    adapter_ = opened->holds_adapter() ? std::move(opened->adapter_) : std::move(opened);
  }
  return adapter_.get();
}

void Input::require_frozen_base(const Input& run) const {
  if (checkpoint().tensors.empty()) return;
  const StoredParameters ours = parameters_of(opened());
  const std::string head = run.vocabulary(run.state()).head;
  StateDict theirs = run.state();
  std::erase_if(theirs.tensors, [&](const StateDict::Tensor& tensor) {
    return tensor.is_training_state || run.parted_.replaced.contains(tensor.name);
  });
  if (theirs.config.is_null()) theirs.config = opened_.config;
  shardwright::arrange_like(context_, theirs, opened());
  std::vector<std::string> unseen;
  for (const auto& [name, frozen] : parameters_of(theirs)) {
    const auto own = ours.find(name);
    if (own == ours.end() || !are_comparable(*own->second, *frozen)) {
      if (name != head) unseen.push_back(name);
    } else if (!is_same_weight(*own->second, *frozen, context_.work)) {
      throw Error(
          fmt::format("the adapter in {} was not trained on {}", run.label_, label_),
          {.cause = fmt::format(
               "the base that lies with it has another {}; it is another model, or the run trained that too", name),
           .works = fmt::format("{0} as the model and no --adapter, which folds it into its own base; or, to use "
                                "this model all the same, the adapter that `merge {0} --adapter-only` writes",
                                run.label_)});
    }
  }
  if (unseen.empty()) return;
  context_.work.note(fmt::format("{} stores these otherwise, so they are not compared with the frozen base in {}: {}",
                                 label_, run.label_, some_of(fold_numbered(unseen))));
}

}  // namespace shardwright
