// The checkpoint that a command works on: opened, made a state dict, and taken through the steps that need no plan.
#pragma once

#include <exception>
#include <memory>
#include <shardwright/adapter.hpp>
#include <shardwright/adapter_format.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/model_library.hpp>
#include <shardwright/state_dict.hpp>
#include <string>

#include "checkpoint/alike_stacks.hpp"
#include "checkpoint/context.hpp"
#include "checkpoint/namings/translation.hpp"
#include "plan/describe.hpp"
#include "plan/planner.hpp"
#include "transfer/stored_source.hpp"

namespace shardwright {

class Input final : public OpenModel {
 public:
  /// Opens the model that the setting `key` names.
  Input(const Context& context, std::string_view key, ReadOptions options = {});
  /// A model that lies in no files. Its tensors have no sources, and take no steps.
  Input(const Context& context, std::string label, StateDict held);

  const Registry& registry() const override { return context_.registry; }
  Work& work() const override { return context_.work; }
  const Data& settings() const override { return context_.settings; }
  const Data& setting(std::string_view name) const override;
  bool is_dropped(const std::string& name) const override;
  const std::string& label() const override { return label_; }
  const Location& path() const override { return path_; }
  const Checkpoint& checkpoint() const override { return *checkpoint_; }
  const Translation& translation() const override { return translation_; }
  const StateDict& opened() const override;
  const StateDict& state() const override { return state_; }
  const Data& own_config() const override { return own_config_; }
  Data config() const override;
  bool has_base_config() const override { return has_base_config_; }
  StateDict base_tensors() const override;
  bool is_adapter() const override { return !is_live() && context_.ask<AdapterFormat>().recognise(checkpoint()); }
  const Input* adapter() const override;
  std::string family() const override;
  std::string likely_family(const Data& config) const override;
  Model model() const override;
  Model described_by(const std::string& family) const override;

  /// Whether an earlier step of this job wrote it, and so has already made the job's changes.
  bool is_output() const { return is_output_; }
  const std::string& format() const { return format_; }
  const std::shared_ptr<const OpenCheckpoint>& open() const { return open_; }
  /// All that reads its files, and so can find damage.
  const std::vector<std::shared_ptr<const StoredSource>>& sources() const { return sources_; }
  /// Where the model's tensors lay in a trainer's nested state; empty at the top.
  const Data::List& model_path() const { return training_.model_path; }
  bool has_training_state() const { return !training_.items.empty(); }
  /// Whether it is a frozen base whose adapter() lies in the same files. That one is always folded in.
  bool holds_adapter() const { return parted_.content == Parted::Content::both; }
  /// Whether it has an adapter, and all its tensors are still named as the trainer had them.
  bool is_live() const { return parted_.content == Parted::Content::live; }
  /// Whether a file is the model's config or an adapter's. Those are parsed, and decide the tensors' values.
  bool is_config(const SideFile& side) const;
  /// The tensors that a cast must leave alone.
  std::set<std::string> precise_tensors() const;

  /// Gives state() the vocabulary and the head that an adapter was trained with. It has those of adapter() already.
  void fit_to(const Input& adapter);
  /// Makes state() hold its tensors in that form, or as another model's are held.
  void arrange(Form form);
  void arrange_like(const Input& other);

  /// Frees what it holds for each of the model's tensors, once those are converted. It can still plan `model`.
  void release_tensors(const Model& model);

  /// Says which files are missing; empty if none is.
  std::string absence() const;
  void require_weights() const;
  /// Throws if the format's naming cannot be applied, so that the tensors are not yet the model's.
  void require_convertible() const;
  /// Throws if an adapter in its files could not be told from the base, or lacks its config.
  void require_parted() const;
  /// Throws if a file of this checkpoint, or of another that the command has opened, is no longer as it was.
  void require_unchanged() const { context_.originals.require_unchanged(); }

  /// It lacks the later members of `stacks`.
  Model model(const std::string& family, const std::vector<Rule>& rules,
              const std::vector<AlikeStack>& stacks = {}) const;
  /// If no family has the model type, tells the user, and names the closest.
  void note_unknown_type() const;
  /// With the job's rules, adapter, mutators and cast.
  Model prepared(Joining joining) const;
  /// Ready to run on one rank, with nothing rounded. `usual_family` serves if it has none of its own.
  Model uncut(const std::string& usual_family, bool with_mutators, Joining joining) const;
  /// To be written with every tensor whole. This needs neither a family nor a config.
  Model whole() const;
  /// The same with no weight quantised. With `is_exact`, dequantised and folded ones are left as f32.
  Model plain(bool is_exact) const;
  /// Of what a job has made of it, by the family of that state's config.
  Model decoded(const StateDict& state, const std::vector<Rule>& rules) const;
  /// Whether it is to be stored as a release is, or quantised.
  bool is_repacked() const { return !setting("like").is_null() || setting("output").has("quantise"); }

  /// Cuts one of its models as the job says.
  Plan plan(const Model& model, const std::vector<FirstMember>& firsts = {}) const;
  /// The same, but a job that names no layout gets the checkpoint's own.
  Plan plan_of(const Model& model) const override;

 private:
  /// The adapter that lies in the files of `whole`.
  Input(const Input& whole, Checkpoint adapter, ReadOptions options);

  std::string family_for(const Data& config) const;
  void add_originals(const StateDict& state) const;
  void open_files(const ReadOptions& options);
  void unwrap(Checkpoint& checkpoint, const ReadOptions& options);
  AdapterChoices adapter_choices() const;
  void part(Checkpoint& checkpoint);
  void require_frozen_base(const Input& run) const;
  void name_tensors(Checkpoint& checkpoint);
  /// Fills opened() and state().
  void open_tensors(ReadOptions options);
  /// Puts the checkpoint's own tensors before those that `state` has.
  void list_stored(StateDict& state) const;

  const Context& context_;
  std::string key_;
  std::string label_;
  bool is_output_ = false;
  Location path_;
  std::string format_;
  TrainingState training_;
  Translation translation_;
  std::shared_ptr<const OpenCheckpoint> open_;
  /// In `open_`, once the tensors have their names.
  const Checkpoint* checkpoint_ = nullptr;
  /// In `open_` too: the plan that it was written by, or null.
  Plan* stored_plan_ = nullptr;
  std::vector<std::shared_ptr<const StoredSource>> sources_;
  Data own_config_;
  /// Why the config cannot be read. Whole tensors can be moved about without it.
  std::exception_ptr config_problem_;
  bool has_base_ = false;
  bool has_base_config_ = false;
  /// The checkpoint's own tensors are listed here only on demand, since most jobs need just state().
  mutable StateDict opened_;
  mutable bool is_unlisted_ = false;
  StateDict state_;
  Parted parted_;
  /// Why it is live against the job's wish. It can still be inspected and checked.
  std::exception_ptr parting_problem_;
  /// The one in its own files, else what the job names.
  mutable std::unique_ptr<const Input> adapter_;
};

}  // namespace shardwright
