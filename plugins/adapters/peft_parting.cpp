#include "peft_parting.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/text.hpp>

#include "paths.hpp"
#include "peft_config.hpp"
#include "peft_names.hpp"

namespace shardwright::peft {
namespace {

constexpr const char* base_key = "base_model_name_or_path";

bool has_side_file(const Checkpoint& checkpoint, std::string_view name) {
  return std::ranges::count(checkpoint.side_files, name, &SideFile::name) > 0;
}

SideFile config_file_of(const Data& config) {
  const std::string text = config.json(2) + "\n";
  return {.name = std::string(adapter_config_name), .size_bytes = std::ssize(text), .literal = text};
}

std::string sources_of(const std::vector<Statement>& statements) {
  std::vector<std::string> files;
  files.reserve(statements.size());
  for (const Statement& one : statements) files.push_back(one.file.string());
  return files.empty() ? "its tensors and --adapter-alpha" : join(files);
}

/// A file that already says the same stays as it is.
void put_config(const Data& config, const std::vector<Statement>& statements, Checkpoint& checkpoint) {
  const auto own = std::ranges::find(checkpoint.side_files, adapter_config_name, &SideFile::name);
  if (own != checkpoint.side_files.end()) {
    if (own->literal.empty() && read_json_file(path_of(checkpoint, *own)) == config) return;
    checkpoint.side_files.erase(own);
  }
  checkpoint.side_files.push_back(config_file_of(config));
  checkpoint.account.change(std::string(adapter_config_name), "written from " + sources_of(statements));
}

/// Some published models keep their adapters' modules, but none keeps PEFT's outer one.
bool is_trainers(const Checkpoint& checkpoint, const AdapterChoices& choices) {
  const auto is_wrapped = [](const StoredTensor& one) { return one.name.find(wrapped_prefix) != std::string::npos; };
  return checkpoint.provenance || choices.are_given() || has_side_file(checkpoint, adapter_config_name) ||
         std::ranges::any_of(checkpoint.tensors, is_wrapped);
}

std::string chosen_adapter(const OpenModel& model, const Data& given, const std::set<std::string>& adapters) {
  if (adapters.empty() || (given.is_null() && adapters.size() == 1)) return adapters.empty() ? "" : *adapters.begin();
  const std::vector<std::string> all(adapters.begin(), adapters.end());
  if (given.is_null()) {
    throw Error(fmt::format("{} holds several LoRA adapters: {}", model.label(), join(all)),
                {.cause = "nothing in the files shows which is meant",
                 .works = fmt::format("--adapter-name {}, or another; or --names stored, which keeps them all",
                                      adapters.contains(std::string(usual_adapter)) ? usual_adapter : all.front())});
  }
  if (adapters.contains(given.as_text())) return given.as_text();
  throw Error(fmt::format("{} has no adapter `{}`", model.label(), given.as_text()),
              {.where = given.origin(), .works = suggest(given.as_text(), all)});
}

/// The folder of the model that a setting names; empty if it is not found.
Location folder_of(const OpenModel& model, const std::string& name, const Location& from) {
  try {
    return model.registry().get<Finder>(default_extension).locate(model.registry(), name, from, "");
  } catch (const Cancelled&) {
    throw;
  } catch (const Error&) {
    return {};  // An adapter is whole without its base.
  }
}

class Parting {
 public:
  Parting(const OpenModel& model, const AdapterChoices& choices, const Checkpoint& checkpoint)
      : model_(model), use_(choices.use), names_(names_in(checkpoint)) {
    const std::string adapter = chosen_adapter(model, choices.name, adapters_in(checkpoint));
    std::erase_if(names_, [&](const Named& one) {
      const bool is_others = one.is_adapters() && one.adapter != adapter;
      if (is_others) account_.leave_out(one.tensor->name, fmt::format("it is of the adapter `{}`", one.adapter));
      return is_others;
    });
    has_base_ = holds_base(names_);
    statements_ = statements_on(model, choices, adapter);
    config_ = settled_config(model, choices, statements_, names_);
    require_understood();
    name_base();
    // These starts take a part out of the base's weights, and what is left of those is here.
    constexpr std::array changing{"pissa", "olora", "corda", "astra", "lora_ga", "loftq"};
    const auto is_start = [&](const char* start) {
      return lower(config_.text("init_lora_weights")).starts_with(start);
    };
    const bool changes_base = config_["init_lora_weights"].is_text() && std::ranges::any_of(changing, is_start);
    if (is_folded() && changes_base) config_.set("init_lora_weights", true);
    if (!is_configured()) require_plain_tie();
    if (has_base_ && use_ == AdapterUse::alone && !changes_base) find_trained(choices);
  }

  Parted apply(Checkpoint& checkpoint, TrainingState& training) {
    Parted parted{keeps_base() ? Parted::Content::both : Parted::Content::adapter};
    std::vector<StoredTensor> adapter = adapters_tensors(parted.replaced);
    std::vector<StoredTensor> base = keeps_base() ? base_tensors() : std::vector<StoredTensor>();
    for (const Named& one : names_) account_for(one);
    for (const Statement& one : statements_) parted.sources.push_back(one.file);

    follow_names(training);
    checkpoint.plan.reset();
    checkpoint.account.add(account_);
    leave_files(checkpoint);
    if (!keeps_base()) {
      checkpoint.tensors = std::move(adapter);
      put_config(config_, statements_, checkpoint);
      return parted;
    }
    model_.work().note(fmt::format("it holds an adapter with the alpha {}, whose config is from {}",
                                   config_["lora_alpha"].json(), sources_of(statements_)));
    checkpoint.tensors = std::move(base);
    parted.adapter.folder = checkpoint.folder;
    parted.adapter.files = checkpoint.files;
    parted.adapter.tensors = std::move(adapter);
    parted.adapter.side_files = {config_file_of(config_)};
    return parted;
  }

 private:
  bool keeps_base() const { return has_base_ && use_ != AdapterUse::alone; }
  bool is_folded() const { return has_base_ && use_ == AdapterUse::fold; }

  bool is_configured() const { return std::ranges::any_of(statements_, &Statement::is_whole); }

  /// A wrapper has only its module and LoRA's tensors. Any other would pass for the base's.
  void require_understood() const {
    std::set<std::string> wrappers;
    for (const Named& one : names_) {
      if (one.is_a()) wrappers.insert(fmt::format("{}{}", wrapped_prefix, one.module));
    }
    for (const Named& one : names_) {
      if (one.role != Role::base) continue;
      for (std::size_t dot = one.saved.find('.'); dot != std::string::npos; dot = one.saved.find('.', dot + 1)) {
        if (!wrappers.contains(one.saved.substr(0, dot)) || one.saved.substr(dot).starts_with(".base_layer.")) continue;
        throw Error(fmt::format("{} holds an adapter of a kind that cannot be read", model_.label()),
                    {.cause = fmt::format("{} is neither the base's nor plain LoRA's", one.tensor->name),
                     .works = "--names stored, which keeps these names"});
      }
    }
  }

  /// The output's config must lead to the base from another folder.
  void name_base() {
    const auto whole = std::ranges::find_if(statements_, &Statement::is_whole);
    const Data& given = model_.setting("base");
    const std::string name = config_[base_key].is_text() ? config_.text(base_key) : "";
    const Location beside = whole == statements_.end() ? model_.checkpoint().folder : whole->file.parent_path();
    const Data& settings = model_.settings();
    const Data& other = use_ != AdapterUse::lend ? given : settings[settings.has("against") ? "against" : "model"];
    // A distant base that the job names another for may be out of this machine's reach.
    const bool is_distant = name.find("://") != std::string::npos;
    if (!name.empty() && (!is_distant || other.is_null())) base_ = folder_of(model_, name, beside);
    if (!base_.empty() && !is_distant && std::filesystem::path(name).is_relative() && exists(beside / name))
      config_.set(base_key, weakly_canonical(absolute(base_)).string());

    if (other.is_null()) return;
    const Location from = typed_location(model_.registry(), other.text("base"));
    base_ = folder_of(model_, other.text("name"), from);
    const bool is_path = !base_.empty() && exists(from / other.text("name"));
    if (name.empty()) config_.set(base_key, is_path ? weakly_canonical(absolute(base_)).string() : other.text("name"));
  }

  /// Null if the base is not here.
  Data base_config() const {
    return base_.empty() || !is_directory(base_) || !exists(base_ / config_name) ? Data()
                                                                                 : read_json_file(base_ / config_name);
  }

  bool is_known_untied() const {
    constexpr const char* key = "tie_word_embeddings";
    const Data config = model_.opened().config.is_null() ? base_config() : model_.opened().config;
    if (config.is_null()) return false;
    return (config.has(key) ? config : language_config(model_.registry(), config))[key] == Data(false);
  }

  /// With `ensure_weight_tying` a tied head is the copy of its table, and a save of each tensor once has only that.
  void require_plain_tie() const {
    StateDict held;
    std::set<std::string> seen;
    for (const Named& one : names_) {
      if (one.role == Role::update || !seen.insert(one.plain).second) continue;
      held.tensors.push_back({one.plain, one.tensor->dtype, one.tensor->shape});
    }
    const auto has_copy = [&](const auto& is_it) {
      return std::ranges::any_of(names_, [&](const Named& one) { return one.role == Role::copy && is_it(one); });
    };
    if (!has_copy([](const Named&) { return true; })) return;
    const Vocabulary tokens = vocabulary_of(model_.registry(), {}, held);
    const auto is_table = [&](const Named& one) { return one.plain == tokens.table; };
    const auto is_tasks_head = [](const Named& one) {
      return contains(std::array{"score", "classifier", "qa_outputs"}, one.module);
    };
    if (!has_copy(is_table) || seen.contains(tokens.head) || has_copy(is_tasks_head) || is_known_untied()) return;
    ask_for_config(model_, fmt::format("whether a tied head shares the copy of {}, as `ensure_weight_tying` has it",
                                       tokens.table));
  }

  /// A script may train more than its config says, such as the norms. What the base lacks, the adapter must have.
  void find_trained(const AdapterChoices& choices) {
    if (base_.empty() || !choices.compare) return;
    is_as_base_ = choices.compare(base_, base_tensors());
    const std::set<std::string> resized = resized_tables();
    for (const Named& one : names_) {
      if (one.role != Role::base || !differs(one) || resized.contains(one.plain)) continue;
      const bool is_adapted = one.saved.find(".base_layer.") != std::string::npos;
      if (ends_in(one.plain, "bias")) {
        if (!is_configured() && config_["bias"] != Data("all")) config_.set("bias", is_adapted ? "lora_only" : "all");
      } else if (is_adapted && !is_tables(one)) {
        throw Error(fmt::format("the adapter in {} was not trained on {}", model_.label(), base_.string()),
                    {.cause = fmt::format("the frozen base that lies with it has another {}", one.plain),
                     .works = "no --adapter-only, which folds it into its own base; or --base with the model that it "
                              "was trained on, or with only that model's config.json"});
      }
    }
  }

  /// A table that has an update may have been unfrozen as well, and its tied head with it.
  static bool is_tables(const Named& one) {
    return one.plain.find("embed") != std::string::npos || ends_in(one.plain, "lm_head.weight");
  }

  bool differs(const Named& one) const {
    const auto found = is_as_base_.find(one.plain);
    return found != is_as_base_.end() && !found->second;
  }

  const char* why_left_out(const Named& one) const {
    if (one.is_adapters()) return "another copy of a table's rows";
    if (use_ == AdapterUse::lend) return "the frozen base, in whose place the model is used";
    if (is_configured() || one.role == Role::original || is_as_base_.contains(one.plain))
      return "the frozen base, which is no part of the adapter";
    return is_as_base_.empty() ? "taken for the base's, though it may have been trained; --base MODEL compares it"
                               : "taken for the base's, which stores it otherwise or not at all";
  }

  /// The tables that were resized for added tokens. They are frozen, but no base has their new rows.
  std::set<std::string> resized_tables() const {
    const Data config = base_config();
    if (config.is_null()) return {};
    const Data rows = language_config(model_.registry(), config)["vocab_size"];
    StateDict frozen;
    for (const Named& one : names_) {
      if (one.role == Role::base || one.role == Role::original)
        frozen.tensors.push_back({one.plain, one.tensor->dtype, one.tensor->shape});
    }
    std::set<std::string> resized;
    for (const auto& [name, dim] : vocabulary_of(model_.registry(), {}, frozen).tensors) {
      if (rows.is_int() && frozen.find(name)->shape.at(dim) != rows.as_int()) resized.insert(name);
    }
    return resized;
  }

  bool is_trained_bias(const Named& one, const std::set<std::string>& adapted) const {
    if (!one.plain.ends_with("bias")) return false;
    return config_["bias"] == Data("all") ||
           (config_["bias"] == Data("lora_only") && adapted.contains(one.plain.substr(0, one.plain.rfind('.'))));
  }

  /// A tied head shares the rows of its table, and PEFT saves them once.
  bool is_tied_rows(const Named& one) const {
    const Data& tokens = config_["trainable_token_indices"];
    const std::string module = without_wrappers(one.module);
    if (!tokens.is_table()) return module.ends_with("lm_head");
    return std::ranges::none_of(tokens.as_table(), [&](const Data::Entry& key) { return module.ends_with(key.first); });
  }

  std::vector<StoredTensor> adapters_tensors(std::set<std::string>& replaced) {
    const std::set<std::string> resized = has_base_ && !is_folded() ? resized_tables() : std::set<std::string>();
    std::set<std::string> adapted;
    for (const Named& one : names_) {
      if (one.is_a()) adapted.insert(one.module);
    }
    std::vector<StoredTensor> tensors;
    for (const Named& one : names_) {
      // A save without the frozen base has only what was trained.
      const bool is_trained =
          one.role == Role::base && !is_folded() &&
          (!has_base_ || resized.contains(one.plain) || differs(one) || is_trained_bias(one, adapted));
      if (is_trained || one.role == Role::copy) {
        replaced.insert(one.plain);
      } else if (one.role != Role::update && (one.role != Role::rows || is_tied_rows(one))) {
        continue;
      }
      tensors.emplace_back(*one.tensor).name = one.saved;
      saved_names_[one.tensor->name] = one.saved;
    }
    return tensors;
  }

  std::vector<StoredTensor> base_tensors() const {
    std::map<std::string, std::string> origins;
    std::vector<StoredTensor> tensors;
    for (const Named& one : names_) {
      if (one.is_adapters()) continue;
      if (const auto [other, is_new] = origins.emplace(one.plain, one.tensor->name); !is_new) {
        throw Error(fmt::format("{} and {} would both be {}", other->second, one.tensor->name, one.plain),
                    {.works = "--names stored, which keeps these names"});
      }
      tensors.emplace_back(*one.tensor).name = one.plain;
    }
    return tensors;
  }

  void account_for(const Named& one) {
    const std::string& name = one.tensor->name;
    const bool is_in_adapter = saved_names_.contains(name);
    if (is_folded() && is_in_adapter) {
      account_.change(name, "folded into the model");
    } else if (is_folded() && !one.is_adapters()) {
      if (name != one.plain) account_.change(name, "renamed without PEFT's wrappers");
    } else if (is_in_adapter) {
      if (one.role == Role::base && differs(one)) {
        account_.change(name, "kept in the adapter, since the base has other values");
      } else if (name != one.saved && use_ != AdapterUse::lend) {
        account_.change(name, "renamed as PEFT saves it");
      }
    } else if (one.role == Role::outside) {
      go_without(name);
    } else {
      account_.leave_out(name, why_left_out(one));
    }
  }

  void go_without(const std::string& name) {
    if (use_ == AdapterUse::alone)
      return account_.leave_out(name, "it is no part of the adapter, as --adapter-only asks");
    account_.object(name, "it was trained beside the model, and an adapter has no place for it");
  }

  void follow_names(TrainingState& training) {
    std::erase_if(training.items, [&](const TrainingState::Item& item) {
      if (item.is_weight && !is_folded()) go_without(item.tensor.name);
      return item.is_weight && !is_folded();
    });
    for (TrainingState::Item& item : training.items) {
      if (item.owner && saved_names_.contains(item.owner->parameter))
        item = item.moved(saved_names_[item.owner->parameter]);
    }
  }

  void leave_files(Checkpoint& checkpoint) const {
    std::erase_if(checkpoint.side_files, [&](const SideFile& side) {
      const char* why = nullptr;
      if (side.name == train_meta_name) why = "a trainer's record of the adapter's config";
      if (side.name.starts_with("adapter_model.")) why = "another copy of the adapter";
      if (side.name == adapter_config_name && keeps_base()) why = "it describes the adapter, which is folded in";
      // Beside a config.json, transformers would look for a whole model's weights.
      if (side.name == config_name && use_ == AdapterUse::alone) why = "it describes the base, and not the adapter";
      if (why != nullptr) checkpoint.account.leave_out(side.name, why);
      return why != nullptr;
    });
  }

  const OpenModel& model_;
  AdapterUse use_;
  /// Without those of other adapters.
  std::vector<Named> names_;
  bool has_base_ = false;
  std::vector<Statement> statements_;
  Data config_;
  /// The model that the adapter is to go with, if it is known.
  Location base_;
  /// By plain name, for the tensors that were compared with that model's.
  std::map<std::string, bool> is_as_base_;
  std::map<std::string, std::string> saved_names_;
  Account account_;
};

/// The user may still supply or mend the config of an adapter's own folder.
Parted with_users_config(const OpenModel& model, const AdapterChoices& choices, Checkpoint& checkpoint) {
  if (choices.config.is_null() && choices.alpha.is_null()) return {};
  const std::vector<Statement> statements = statements_on(model, choices, "");
  put_config(settled_config(model, choices, statements, names_in(checkpoint)), statements, checkpoint);
  Parted parted{Parted::Content::adapter};
  for (const Statement& one : statements) parted.sources.push_back(one.file);
  return parted;
}

/// A run that is resumed from the output will be merged from there too, so a config from another folder goes along.
Parted kept_live(const OpenModel& model, const AdapterChoices& choices, Checkpoint& checkpoint) {
  const std::set<std::string> adapters = adapters_in(checkpoint);
  if (choices.use != AdapterUse::resume || adapters.size() > 1 || has_side_file(checkpoint, adapter_config_name))
    return {Parted::Content::live};
  const std::vector<Statement> statements = statements_on(model, choices, *adapters.begin());
  const auto whole = std::ranges::find_if(statements, &Statement::is_whole);
  if (whole != statements.end()) put_config(whole->keys, {*whole}, checkpoint);
  return {Parted::Content::live};
}

}  // namespace

Parted part_checkpoint(const OpenModel& model, const AdapterChoices& choices, bool is_saved, Checkpoint& checkpoint,
                       TrainingState& training) {
  const bool is_kept = choices.use == AdapterUse::resume || choices.use == AdapterUse::as_stored;
  if (!adapters_in(checkpoint).empty()) {
    if (!is_trainers(checkpoint, choices)) return {};
    return is_kept ? kept_live(model, choices, checkpoint)
                   : Parting(model, choices, checkpoint).apply(checkpoint, training);
  }
  if (is_saved) return with_users_config(model, choices, checkpoint);
  // accelerate saves only the adapter, under the names of PEFT's file. Other libraries' files have no such config.
  if (is_kept || (!checkpoint.provenance && !choices.are_given())) return {};
  const std::vector<Named> names = names_in(checkpoint);
  if (names.empty() || holds_base(names) || (!choices.are_given() && statements_on(model, choices, "").empty()))
    return {};
  return Parting(model, choices, checkpoint).apply(checkpoint, training);
}

}  // namespace shardwright::peft
